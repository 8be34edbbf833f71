"""A NumPy solver's result is wrapped in `zero_grad`, and `grad` still asks the solver for its rule."""

import numpy as np
import pytensor
import pytensor.tensor as pt

EXPECT = {"kind": ["no_gradient_defined"], "parameters": {}, "raises": "NotImplementedError"}


@pytensor.wrap_py(itypes=[pt.dvector], otypes=[pt.dvector])
def project_on_simplex(v):
    return np.maximum(v, 0) / np.maximum(v, 0).sum()


def build():
    weights = pytensor.shared(np.array([0.5, -0.2, 0.9]), name="weights")
    nearest = project_on_simplex(weights)  # culprit
    cost = pt.sum((weights - pytensor.gradient.zero_grad(nearest)) ** 2)
    return cost, (), {"wrt": [weights]}
