"""The prior on a scale is built from `get_value()`, so the scale is no part of the cost's graph."""

import numpy as np
import pytensor
import pytensor.tensor as pt

EXPECT = {"kind": ["unused", "left_graph"], "parameters": {"scale": "none", "w": "flowing"}, "raises": "DisconnectedInputError", "own_backward": True}


def build():
    w = pytensor.shared(np.array([0.5, -1.0]), name="w")
    scale = pytensor.shared(1.5, name="scale")

    def step():
        width = scale.get_value()  # culprit
        cost = pt.sum((w / width) ** 2) + 2 * np.log(width)
        return pytensor.grad(cost, [w, scale])

    return step, (), {"wrt": [w, scale]}
