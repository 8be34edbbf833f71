"""`set_subtensor` returns a new tensor, which the code throws away as if it had written in place."""

import numpy as np
import pytensor
import pytensor.tensor as pt

EXPECT = {"kind": ["unused"], "parameters": {"rate": "none", "level": "flowing"}, "raises": "DisconnectedInputError", "own_backward": True}


def build():
    rate, level = pytensor.shared(0.3, name="rate"), pytensor.shared(1.0, name="level")

    def step():
        curve = pt.zeros(4) + level
        pt.set_subtensor(curve[1:], pt.exp(-rate * np.arange(3.0)))  # culprit
        return pytensor.grad(pt.sum((curve - 0.5) ** 2), [rate, level])

    return step, (), {"wrt": [rate, level]}
