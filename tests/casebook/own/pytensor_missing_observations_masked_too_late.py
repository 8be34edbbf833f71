"""Missing readings are NaN, and their errors are multiplied by a mask of zeros."""

import numpy as np
import pytensor.tensor as pt

EXPECT = {"kind": ["nonfinite_forward"], "parameters": {"slope": "nonfinite"}}


def build():
    slope, readings = pt.dscalar("slope"), pt.dvector("readings")
    hours = np.arange(5.0)
    residual = pt.tanh(slope * hours * readings) - 0.5  # culprit
    cost = pt.sum((1.0 - pt.isnan(readings)) * pt.sqrt(1 + residual**2))
    return cost, (), {"wrt": [slope], "inputs": {slope: 0.3, readings: np.array([0.1, 0.4, np.nan, 0.9, 1.3])}}
