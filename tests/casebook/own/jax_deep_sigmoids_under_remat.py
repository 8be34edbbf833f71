"""Sixteen checkpointed sigmoid layers leave the first ones almost nothing."""

import jax
import jax.numpy as jnp
import numpy as np

EXPECT = {"kind": ["vanishing"], "parameters": {}}


def draw(seed, *shape):
    return jnp.asarray(0.7 * np.random.default_rng(seed).normal(size=shape), jnp.float32)


@jax.checkpoint
def layer(w, h):
    return jax.nn.sigmoid(h @ w)  # culprit


def loss(weights, h):
    for w in weights:
        h = layer(w, h)
    return jnp.mean((h - 1.0) ** 2)


def build():
    return loss, ([0.3 * draw(seed, 8, 8) for seed in range(16)], draw(20, 4, 8)), {}
