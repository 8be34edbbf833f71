"""A hand-built covariance is not positive definite at the starting point."""

import numpy as np
import pytensor.tensor as pt

EXPECT = {"kind": ["nonfinite_forward", "forward_error"], "parameters": {}}


def build():
    rho, mean = pt.dscalar("rho"), pt.dvector("mean")
    covariance = pt.eye(3) + rho * (1 - pt.eye(3))
    factor = pt.linalg.cholesky(covariance)  # culprit
    z = pt.linalg.solve_triangular(factor, np.array([0.3, -0.2, 0.5]) - mean, lower=True, check_finite=False)
    cost = 0.5 * pt.sum(z**2) + pt.log(pt.diag(factor)).sum()
    return cost, (), {"wrt": [rho, mean], "inputs": {rho: -0.8, mean: np.zeros(3)}}
