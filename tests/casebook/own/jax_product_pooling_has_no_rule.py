"""A window product built from reduce_window cannot be differentiated."""

import jax
import jax.numpy as jnp
import numpy as np

EXPECT = {"kind": ["no_gradient_defined", "backward_error"], "parameters": {}, "raises": "Error"}


def draw(seed, *shape):
    return jnp.asarray(0.7 * np.random.default_rng(seed).normal(size=shape), jnp.float32)


def loss(params, x):
    gates = jax.nn.sigmoid(x * params["gain"])
    pooled = jax.lax.reduce_window(gates, 1.0, jax.lax.mul, (2,), (2,), "VALID")  # culprit
    return jnp.sum(pooled)


def build():
    return loss, ({"gain": draw(0, 6)}, draw(1, 6)), {}
