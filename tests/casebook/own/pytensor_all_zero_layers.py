"""Both layers of a perceptron start at zero, as the tutorial's logistic regression does."""

import numpy as np
import pytensor
import pytensor.tensor as pt

EXPECT = {"kind": ["zero_gradient"], "parameters": {"w1": "zero", "w2": "zero", "b2": "flowing"}}


def build():
    rng = np.random.default_rng(0)
    w1, w2, b2 = (pytensor.shared(np.zeros(shape), name=name) for name, shape in {"w1": (4, 5), "w2": (5, 3), "b2": (3,)}.items())  # culprit
    x = pt.matrix("x")
    hidden = pt.tanh(pt.dot(x, w1))  # culprit
    p = pt.special.softmax(pt.dot(hidden, w2) + b2, axis=1)  # culprit
    return -pt.log(p)[np.arange(4), np.array([0, 0, 1, 2])].mean(), (), {"wrt": [w1, w2, b2], "inputs": {x: rng.normal(size=(4, 4))}}
