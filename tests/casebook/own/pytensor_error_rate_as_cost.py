"""Logistic regression is trained on its error rate, and never moves."""

import numpy as np
import pytensor
import pytensor.tensor as pt

EXPECT = {"kind": ["non_differentiable"], "parameters": {"w": "zero", "b": "zero"}}


def build():
    rng = np.random.default_rng(0)
    w, b = pytensor.shared(rng.normal(size=(5, 3)), name="w"), pytensor.shared(np.zeros(3), name="b")
    x, y = pt.matrix("x"), pt.lvector("y")
    p_y_given_x = pt.special.softmax(pt.dot(x, w) + b, axis=1)
    y_pred = pt.argmax(p_y_given_x, axis=1)  # culprit
    cost = pt.mean(pt.neq(y_pred, y))
    return cost, (), {"wrt": [w, b], "inputs": {x: rng.normal(size=(8, 5)), y: rng.integers(3, size=8)}}
