"""Healthy: weights are binarised straight through, and the gradient is clipped on its way back."""

import numpy as np
import pytensor
import pytensor.tensor as pt

EXPECT = {"kind": [], "parameters": {"w": "flowing", "out": "flowing"}}


def build():
    rng = np.random.default_rng(0)
    w, out = pytensor.shared(0.3 * rng.normal(size=(4, 5)), name="w"), pytensor.shared(rng.normal(size=5), name="out")
    x = pt.matrix("x")
    binary = w + pytensor.gradient.zero_grad(pt.sign(w) - w)
    hidden = pytensor.gradient.grad_clip(pt.tanh(0.3 * x @ binary), -0.05, 0.05)
    return pt.mean((hidden @ out - 1) ** 2), (), {"wrt": [w, out], "inputs": {x: rng.normal(size=(6, 4))}, "verify": True}
