"""Healthy: the loss holds the network's derivative by its input, and a boundary term."""

import numpy as np
import pytensor
import pytensor.tensor as pt

EXPECT = {"kind": [], "parameters": {"w": "flowing", "b": "flowing", "v": "flowing"}}


def build():
    rng = np.random.default_rng(0)
    w, b, v = (pytensor.shared(rng.normal(size=5), name=name) for name in "wbv")
    t = pt.vector("t")

    def loss():
        u = pt.tanh(t[:, None] * w + b) @ v
        slope = pytensor.grad(u.sum(), t)
        return pt.mean((slope + u) ** 2) + (u[0] - 1.0) ** 2

    return loss, (), {"wrt": [w, b, v], "inputs": {t: np.linspace(0, 1, 7)}}
