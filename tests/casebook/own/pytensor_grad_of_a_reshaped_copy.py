"""The gradient is asked for a flattened view of the weights, which the cost was not built from."""

import numpy as np
import pytensor
import pytensor.tensor as pt

EXPECT = {"kind": ["unused"], "parameters": {"flat": "none", "bias": "flowing"}, "raises": "DisconnectedInputError"}


def build():
    rng = np.random.default_rng(0)
    w, bias = pytensor.shared(rng.normal(size=(3, 2)), name="w"), pytensor.shared(np.zeros(2), name="bias")
    x = pt.matrix("x")
    cost = pt.sum(pt.tanh(x @ w + bias) ** 2)
    flat = w.flatten()  # culprit
    return cost, (), {"wrt": {"flat": flat, "bias": bias}, "inputs": {x: rng.normal(size=(4, 3))}}
