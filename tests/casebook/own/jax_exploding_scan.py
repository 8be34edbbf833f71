"""A linear recurrence with a large matrix, under scan."""

import jax
import jax.numpy as jnp
import numpy as np

EXPECT = {"kind": ["exploding"], "parameters": {"recurrent": "flowing"}}


def draw(seed, *shape):
    return jnp.asarray(0.7 * np.random.default_rng(seed).normal(size=shape), jnp.float32)


def loss(params, sequence):
    def cell(h, x):
        return h @ params["recurrent"] + x @ params["input"], None  # culprit

    h, _ = jax.lax.scan(cell, jnp.zeros(6), sequence)
    return jnp.mean(jnp.abs(h))


def build():
    return loss, ({"recurrent": 1.2 * draw(0, 6, 6), "input": draw(1, 2, 6)}, draw(2, 60, 2)), {}
