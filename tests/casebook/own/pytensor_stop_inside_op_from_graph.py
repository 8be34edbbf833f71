"""A reusable block, wrapped in OpFromGraph, keeps a `zero_grad` from the days when its gate was fixed."""

import numpy as np
import pytensor
import pytensor.tensor as pt

EXPECT = {"kind": ["stop_gradient"], "parameters": {"gate": "zero", "value": "flowing"}}


def gated_block():
    x, g, v = pt.matrix(), pt.matrix(), pt.matrix()
    opening = pytensor.gradient.zero_grad(pt.sigmoid(x @ g))  # culprit
    return pytensor.OpFromGraph([x, g, v], [opening * pt.tanh(x @ v)])


def build():
    rng = np.random.default_rng(0)
    gate, value = (pytensor.shared(rng.normal(size=(3, 3)), name=name) for name in ("gate", "value"))
    block, x = gated_block(), pt.matrix("x")
    cost = pt.mean((block(block(x, gate, value), gate, value) - 0.3) ** 2)
    return cost, (), {"wrt": [gate, value], "inputs": {x: rng.normal(size=(4, 3))}}
