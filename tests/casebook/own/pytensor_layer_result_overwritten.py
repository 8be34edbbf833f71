"""The second layer takes the input again, so the first one's result is never used."""

import numpy as np
import pytensor
import pytensor.tensor as pt

EXPECT = {"kind": ["unused"], "parameters": {"w1": "none", "w2": "flowing"}, "raises": "DisconnectedInputError"}


def build():
    rng = np.random.default_rng(0)
    w1, w2 = (pytensor.shared(rng.normal(size=(3, 3)), name=name) for name in ("w1", "w2"))
    x = pt.matrix("x")

    def loss():
        h = pt.tanh(pt.dot(x, w1))  # culprit
        h = pt.tanh(pt.dot(x, w2))  # culprit
        return pt.mean(h**2)

    return loss, (), {"wrt": [w1, w2], "inputs": {x: rng.normal(size=(4, 3))}}
