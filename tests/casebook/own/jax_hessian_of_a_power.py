"""Newton's method needs the Hessian of |x|^1.5, which is infinite at a start of zero."""

import jax
import jax.numpy as jnp

EXPECT = {"kind": ["nonfinite_backward", "nonfinite_forward"], "parameters": {}, "own_backward": True}


def energy(x):
    return jnp.sum(jnp.abs(x) ** 1.5) + jnp.sum((x - 1) ** 2)  # culprit


def build():
    return jax.hessian(energy), (jnp.array([0.0, 0.5]),), {}
