"""A parameter starts as jnp.array(2), and jax.grad refuses integers."""

import jax
import jax.numpy as jnp
import numpy as np

EXPECT = {"kind": ["non_differentiable"], "parameters": {}, "raises": "TypeError", "own_backward": True}


def draw(seed, *shape):
    return jnp.asarray(0.7 * np.random.default_rng(seed).normal(size=shape), jnp.float32)


def loss(params, x):
    return jnp.mean((params["slope"] * x + params["offset"] - 1.0) ** 2)


def build():
    params = {"slope": jnp.array(2), "offset": jnp.array(0.5)}
    return lambda: jax.grad(loss)(params, draw(0, 5)), (), {"wrt": params}
