"""A media model raises carried-over spend to a power below one, and the first week has no spend."""

import numpy as np
import pytensor.tensor as pt

EXPECT = {"kind": ["nonfinite_backward"], "parameters": {"decay": "nonfinite", "effect": "flowing"}}


def build():
    decay, effect = pt.dscalar("decay"), pt.dscalar("effect")
    spend, sales = pt.dvector("spend"), pt.dvector("sales")
    carried = spend[1:] + decay * spend[:-1]
    powered = carried**0.7  # culprit
    cost = pt.mean((effect * powered / (powered + 1.0) - sales) ** 2)
    inputs = {decay: 0.4, effect: 2.0, spend: np.array([0.0, 0.0, 3.0, 1.0, 2.0]), sales: np.array([0.1, 1.0, 1.2, 1.4])}
    return cost, (), {"wrt": [decay, effect], "inputs": inputs}
