"""The weights are made from a list of whole numbers and meet integer counts, so the whole product is an integer."""

import numpy as np
import pytensor
import pytensor.tensor as pt

EXPECT = {"kind": ["non_differentiable"], "parameters": {"w": "zero", "b": "flowing"}}


def build():
    w, b = pytensor.shared(np.array([1, 0, 2]), name="w"), pytensor.shared(0.5, name="b")  # culprit
    counts = pt.lmatrix("counts")
    score = pt.sum(counts * w, axis=1)  # culprit
    return pt.mean((score + b - 3.3) ** 2), (), {"wrt": [w, b], "inputs": {counts: np.array([[1, 2, 0], [0, 1, 3]])}}
