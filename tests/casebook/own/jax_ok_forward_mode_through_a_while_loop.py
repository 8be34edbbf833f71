"""Healthy: jacfwd differentiates Newton's iteration for a square root, which reverse mode could not."""

import jax
import jax.numpy as jnp

EXPECT = {"kind": [], "parameters": {}, "own_backward": True}


def roots(a):
    return jax.lax.while_loop(lambda x: jnp.max(jnp.abs(x * x - a)) > 1e-4, lambda x: (x + a / x) / 2, a)


def build():
    return jax.jacfwd(roots), (jnp.array([2.0, 3.0]),), {}
