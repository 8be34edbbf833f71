"""The loop's body returns the term in place of the sum, so only the last layer's penalty counts."""

import jax
import jax.numpy as jnp
import numpy as np

EXPECT = {"kind": ["unused", "zero_gradient"], "parameters": {"start": "zero", "rates": "flowing"}}


def draw(seed, *shape):
    return jnp.asarray(0.7 * np.random.default_rng(seed).normal(size=shape), jnp.float32)


def loss(params):
    def body(i, level):
        return jnp.tanh(params["rates"][i])

    return jax.lax.fori_loop(0, 4, body, 2 * params["start"]) ** 2


def build():
    return loss, ({"start": jnp.array(0.4), "rates": draw(0, 4)},), {}
