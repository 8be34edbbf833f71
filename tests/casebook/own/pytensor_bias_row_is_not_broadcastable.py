"""A shared bias of shape (1, n) is not broadcast, since its type does not say that the length is 1."""

import numpy as np
import pytensor
import pytensor.tensor as pt

EXPECT = {"kind": ["forward_error"], "parameters": {}, "raises": "ValueError"}


def build():
    rng = np.random.default_rng(0)
    w, b = pytensor.shared(rng.normal(size=(3, 2)), name="w"), pytensor.shared(np.zeros((1, 2)), name="b")
    x = pt.matrix("x")
    projected = pt.tanh(pt.dot(x, w))
    logits = projected + b  # culprit
    return pt.sum(pt.sigmoid(logits)), (), {"wrt": [w, b], "inputs": {x: rng.normal(size=(4, 3))}}
