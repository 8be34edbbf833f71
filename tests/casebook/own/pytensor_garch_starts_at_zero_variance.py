"""A volatility recursion starts from zero variance and a zero return, and takes its root inside the scan."""

import numpy as np
import pytensor
import pytensor.tensor as pt

EXPECT = {"kind": ["nonfinite_backward"], "parameters": {"alpha": "nonfinite", "level": "flowing"}}


def build():
    alpha, level, returns = pt.dscalar("alpha"), pt.dscalar("level"), pt.dvector("returns")

    def volatility(previous_return, previous):
        variance = alpha * previous_return**2 + 0.8 * previous**2
        return pt.sqrt(variance)  # culprit

    sigma = pytensor.scan(volatility, sequences=returns[:-1], outputs_info=pt.zeros(()), return_updates=False) + level
    cost = pt.sum(pt.log(sigma) + 0.5 * (returns[1:] / sigma) ** 2)
    return cost, (), {"wrt": [alpha, level], "inputs": {alpha: 0.1, level: 0.2, returns: np.array([0.0, 0.3, -0.5, 0.2, 0.1])}}
