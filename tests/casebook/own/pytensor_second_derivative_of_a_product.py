"""A Hessian is taken through `prod`, whose first derivative uses an op that has none."""

import numpy as np
import pytensor
import pytensor.tensor as pt

EXPECT = {"kind": ["no_gradient_defined"], "parameters": {}, "raises": "NullTypeGradError", "own_backward": True}


def build():
    p = pytensor.shared(np.array([0.2, 0.5, 0.9]), name="p")

    def curvature():
        likelihood = pt.prod(p * (1 - p))  # culprit
        slope = pytensor.grad(likelihood, p)  # culprit
        return pytensor.grad(slope.sum(), p).eval()

    return curvature, (), {"wrt": [p]}
