"""A physics loss differentiates a radial function by its points, one of which is the origin."""

import numpy as np
import pytensor
import pytensor.tensor as pt

EXPECT = {"kind": ["nonfinite_backward", "nonfinite_forward"], "parameters": {"width": "nonfinite"}}


def build():
    width, points = pytensor.shared(0.7, name="width"), pt.matrix("points")

    def loss():
        radius = pt.sqrt(pt.sum(points**2, axis=1))  # culprit
        slope = pytensor.grad(pt.exp(-radius / width).sum(), points)
        return pt.mean((slope.sum(axis=1) + 0.3) ** 2)

    return loss, (), {"wrt": [width], "inputs": {points: np.array([[0.0, 0.0], [0.5, 0.2], [1.0, -1.0]])}}
