"""Healthy: a while loop finds a fixed point behind a stop, and one more step carries the gradient."""

import jax
import jax.numpy as jnp
import numpy as np

EXPECT = {"kind": [], "parameters": {"w": "flowing", "u": "flowing"}}


def draw(seed, *shape):
    return jnp.asarray(0.7 * np.random.default_rng(seed).normal(size=shape), jnp.float32)


def loss(params, x):
    def advance(z):
        return jnp.tanh(z @ params["w"] + x @ params["u"])

    z = jax.lax.while_loop(lambda z: jnp.abs(advance(z) - z).max() > 1e-3, advance, jnp.zeros((4, 3)))
    return jnp.mean((advance(jax.lax.stop_gradient(z)) - 0.5) ** 2)


def build():
    return loss, ({"w": 0.2 * draw(0, 3, 3), "u": draw(1, 2, 3)}, draw(2, 4, 2)), {}
