"""A transposed matrix, inside a jitted loss."""

import jax
import jax.numpy as jnp
import numpy as np

EXPECT = {"kind": ["forward_error"], "parameters": {}, "raises": "TypeError"}


def draw(seed, *shape):
    return jnp.asarray(0.7 * np.random.default_rng(seed).normal(size=shape), jnp.float32)


@jax.jit
def loss(params, x):
    hidden = jnp.tanh(x @ params["first"])
    return jnp.mean(hidden @ params["second"])  # culprit


def build():
    return loss, ({"first": draw(0, 3, 5), "second": draw(1, 2, 5)}, draw(2, 4, 3)), {}
