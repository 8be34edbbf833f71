"""Features are standardised, and one of them is the same in every row."""

import numpy as np
import pytensor.tensor as pt

EXPECT = {"kind": ["nonfinite_backward"], "parameters": {"gain": "nonfinite", "w": "flowing"}}


def build():
    gain, w, x = pt.dvector("gain"), pt.dvector("w"), pt.dmatrix("x")
    scaled = x * gain
    spread = scaled.std(axis=0)  # culprit
    cost = pt.mean((((scaled - scaled.mean(axis=0)) / (spread + 1e-3)) @ w - np.array([1.0, 0.0, 2.0])) ** 2)
    return cost, (), {"wrt": [gain, w], "inputs": {gain: np.ones(2), w: np.array([0.5, 0.3]), x: np.array([[1.0, 2], [1, 3], [1, 7]])}}
