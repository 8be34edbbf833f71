"""A Huber loss with a Python `if` works under grad, and raises once it is jitted."""

import jax
import jax.numpy as jnp
import numpy as np

EXPECT = {"kind": ["forward_error", "mode_mismatch"], "parameters": {}, "raises": "TracerBoolConversionError"}


def draw(seed, *shape):
    return jnp.asarray(0.7 * np.random.default_rng(seed).normal(size=shape), jnp.float32)


@jax.jit
def loss(params, x, y):
    error = jnp.abs(jnp.mean(x @ params["w"] - y))
    if error < 1:  # culprit
        return 0.5 * error**2
    return error - 0.5


def build():
    return loss, ({"w": draw(0, 3)}, draw(1, 5, 3), draw(2, 5)), {}
