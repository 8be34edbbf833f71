"""Healthy: log(softmax) and log(1 + exp) at logits near 1000, which rewrites make stable."""

import numpy as np
import pytensor.tensor as pt

EXPECT = {"kind": [], "parameters": {"w": "flowing", "v": "flowing"}}


def build():
    w, v = pt.dmatrix("w"), pt.dvector("v")
    x = np.array([[900.0, -400.0], [1.0, 0.5]])
    multiclass = -pt.log(pt.special.softmax(x @ w, axis=1))[np.arange(2), np.array([1, 0])].mean()
    binary = pt.log(1 + pt.exp(x @ v)).sum()
    inputs = {w: np.array([[1.0, -1.0], [0.2, 0.4]]), v: np.array([1.0, 0.1])}
    return multiclass + binary, (), {"wrt": [w, v], "inputs": inputs}
