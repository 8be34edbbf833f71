"""A binary classifier ends in a softmax over its single output."""

import numpy as np
import pytensor
import pytensor.tensor as pt

EXPECT = {"kind": ["zero_gradient"], "parameters": {"w": "zero", "b": "zero"}}


def build():
    rng = np.random.default_rng(0)
    w, b = pytensor.shared(rng.normal(size=(4, 1)), name="w"), pytensor.shared(np.zeros(1), name="b")
    x, y = pt.matrix("x"), pt.matrix("y")
    p = pt.special.softmax(pt.dot(x, w) + b, axis=-1)  # culprit
    cost = pt.mean((p - y) ** 2)
    return cost, (), {"wrt": [w, b], "inputs": {x: rng.normal(size=(6, 4)), y: rng.integers(2, size=(6, 1)).astype(float)}}
