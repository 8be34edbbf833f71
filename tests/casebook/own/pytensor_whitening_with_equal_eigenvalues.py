"""A whitening layer starts from the identity, where the eigenvectors' derivative divides by zero."""

import numpy as np
import pytensor
import pytensor.tensor as pt

EXPECT = {"kind": ["nonfinite_backward"], "parameters": {"factor": "nonfinite"}}


def build():
    factor = pytensor.shared(np.eye(3), name="factor")
    values, vectors = pt.linalg.eigh(factor @ factor.T)  # culprit
    whitened = np.arange(6.0).reshape(2, 3) @ vectors / pt.sqrt(values)
    return pt.sum((whitened - 1) ** 2 * np.array([1.0, 2.0, 3.0])), (), {"wrt": [factor]}
