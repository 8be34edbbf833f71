"""A warm-up flag is never switched off, so the main head behind lax.cond gets zeros."""

import jax
import jax.numpy as jnp
import numpy as np

EXPECT = {"kind": ["zero_gradient", "unused"], "parameters": {"trunk": "flowing", "warm": "flowing", "main": "zero"}}


def draw(seed, *shape):
    return jnp.asarray(0.7 * np.random.default_rng(seed).normal(size=shape), jnp.float32)


def loss(params, x, epoch):
    h = jnp.tanh(x @ params["trunk"])
    out = jax.lax.cond(epoch < 5, lambda: h @ params["warm"], lambda: h @ params["main"])  # culprit
    return jnp.mean((out - 1.0) ** 2)


def build():
    return loss, ({"trunk": draw(0, 3, 4), "warm": draw(1, 4), "main": draw(2, 4)}, draw(3, 5, 3), jnp.array(0)), {}
