"""A NumPy function is applied to activations, and jax.grad raises."""

import jax.numpy as jnp
import numpy as np

EXPECT = {"kind": ["left_graph"], "parameters": {}, "raises": "TracerArrayConversionError"}


def draw(seed, *shape):
    return jnp.asarray(0.7 * np.random.default_rng(seed).normal(size=shape), jnp.float32)


def loss(params, x):
    hidden = x @ params["w"]
    squashed = np.tanh(hidden)  # culprit
    return jnp.mean((params["gain"] * squashed - 1.0) ** 2)


def build():
    return loss, ({"w": draw(0, 3, 2), "gain": jnp.array(0.8)}, draw(1, 5, 3)), {}
