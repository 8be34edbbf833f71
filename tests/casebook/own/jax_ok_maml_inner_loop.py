"""Healthy: five inner gradient steps feed one outer loss."""

import jax
import jax.numpy as jnp
import numpy as np

EXPECT = {"kind": [], "parameters": {"w": "flowing", "v": "flowing"}}


def draw(seed, *shape):
    return jnp.asarray(0.7 * np.random.default_rng(seed).normal(size=shape), jnp.float32)


def error(params, x):
    return jnp.mean((jnp.tanh(x @ params["w"]) @ params["v"] - jnp.sin(x[:, 0])) ** 2)


def meta_loss(params, support, query):
    for _ in range(5):
        params = jax.tree.map(lambda p, g: p - 0.05 * g, params, jax.grad(error)(params, support))
    return error(params, query)


def build():
    return meta_loss, ({"w": draw(0, 2, 4), "v": draw(1, 4)}, draw(2, 6, 2), draw(3, 6, 2)), {}
