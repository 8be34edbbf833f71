"""A NumPy simulator is wrapped as an op, which gives it no gradient."""

import numpy as np
import pytensor
import pytensor.tensor as pt

EXPECT = {"kind": ["no_gradient_defined"], "parameters": {}, "raises": "NotImplementedError"}


@pytensor.wrap_py(itypes=[pt.dvector], otypes=[pt.dvector])
def simulate(theta):
    return theta[0] * np.exp(-theta[1] * np.arange(6.0))


def build():
    theta, sigma = pt.dvector("theta"), pt.dscalar("sigma")
    predicted = simulate(theta)  # culprit
    cost = pt.sum(((predicted - np.linspace(2, 0.3, 6)) / sigma) ** 2) + 6 * pt.log(sigma)
    return cost, (), {"wrt": [theta, sigma], "inputs": {theta: np.array([2.0, 0.3]), sigma: 0.5}}
