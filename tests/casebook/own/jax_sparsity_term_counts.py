"""The sparsity penalty counts non-zero weights, so it changes the loss and never the gradient."""

import jax.numpy as jnp
import numpy as np

EXPECT = {"kind": ["non_differentiable"], "parameters": {"w": "flowing"}}


def draw(seed, *shape):
    return jnp.asarray(0.7 * np.random.default_rng(seed).normal(size=shape), jnp.float32)


def loss(params, x, y):
    error = jnp.mean((x @ params["w"] - y) ** 2)
    active = jnp.sum(jnp.abs(params["w"]) > 0.1)  # culprit
    return error + 0.01 * active


def build():
    return loss, ({"w": draw(0, 6)}, draw(1, 9, 6), draw(2, 9)), {}
