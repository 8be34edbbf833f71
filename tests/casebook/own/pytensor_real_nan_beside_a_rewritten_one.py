"""A softplus overflows as written, which rewrites mend. The norm of an all-zero offset is the real fault."""

import numpy as np
import pytensor.tensor as pt

EXPECT = {"kind": ["nonfinite_backward"], "parameters": {"w": "nonfinite", "b": "flowing"}}


def build():
    w, b, x = pt.dvector("w"), pt.dscalar("b"), pt.dmatrix("x")
    margin = x @ w + b
    fit = pt.sum(pt.log(1 + pt.exp(margin)))
    drift = pt.sqrt(pt.sum((w - np.array([1.0, 2.0])) ** 2))  # culprit
    return fit + drift, (), {"wrt": [w, b], "inputs": {w: np.array([1.0, 2.0]), b: 0.1, x: np.array([[500.0, 300.0], [0.2, -0.4]])}}
