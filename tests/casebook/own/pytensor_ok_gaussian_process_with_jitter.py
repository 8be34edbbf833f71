"""Healthy: a marginal likelihood through a Cholesky factor, with bounds that switch to minus infinity."""

import numpy as np
import pytensor.tensor as pt

EXPECT = {"kind": [], "parameters": {"log_length": "flowing", "amplitude": "flowing"}}


def build():
    log_length, amplitude = pt.dscalar("log_length"), pt.dscalar("amplitude")
    points = np.linspace(0, 3, 8)
    kernel = amplitude**2 * pt.exp(-0.5 * (points[:, None] - points) ** 2 / pt.exp(2 * log_length)) + 1e-2 * pt.eye(8)
    factor = pt.linalg.cholesky(kernel)
    z = pt.linalg.solve_triangular(factor, np.sin(points), lower=True)
    logp = -0.5 * z @ z - pt.log(pt.diag(factor)).sum() + pt.switch(amplitude > 0, -amplitude, -np.inf)
    return -logp, (), {"wrt": [log_length, amplitude], "inputs": {log_length: 0.1, amplitude: 1.3}, "verify": True}
