"""A Matern kernel takes the root of squared distances, whose diagonal is zero."""

import numpy as np
import pytensor.tensor as pt

EXPECT = {"kind": ["nonfinite_backward"], "parameters": {"length": "nonfinite", "noise": "flowing"}}


def build():
    length, noise = pt.dscalar("length"), pt.dscalar("noise")
    points, y = pt.dvector("points"), pt.dvector("y")
    scaled = points / length
    r = pt.sqrt((scaled[:, None] - scaled[None, :]) ** 2 + (scaled[:, None] * 0.5 - scaled[None, :] * 0.5) ** 2)  # culprit
    kernel = (1 + np.sqrt(3) * r) * pt.exp(-np.sqrt(3) * r) + noise**2 * pt.eye(5)
    cost = 0.5 * y @ pt.linalg.solve(kernel, y) + 0.5 * pt.linalg.slogdet(kernel)[1]
    inputs = {length: 0.8, noise: 0.3, points: np.linspace(0, 2, 5), y: np.array([0.1, 0.5, 0.9, 0.4, -0.2])}
    return cost, (), {"wrt": [length, noise], "inputs": inputs}
