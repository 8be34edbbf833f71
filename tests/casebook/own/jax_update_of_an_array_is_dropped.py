"""The result of `.at[].set` is thrown away, as if it worked in place."""

import jax.numpy as jnp
import numpy as np

EXPECT = {"kind": ["unused"], "parameters": {"boundary": "zero", "inside": "flowing"}}


def draw(seed, *shape):
    return jnp.asarray(0.7 * np.random.default_rng(seed).normal(size=shape), jnp.float32)


def loss(params, target):
    field = jnp.zeros(6).at[1:-1].set(params["inside"])
    field.at[0].set(params["boundary"])  # culprit
    return jnp.sum((jnp.diff(field) - target) ** 2)


def build():
    return loss, ({"inside": draw(0, 4), "boundary": 0.5}, draw(1, 5)), {}
