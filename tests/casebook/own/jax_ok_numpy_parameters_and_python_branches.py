"""Healthy: NumPy arrays in a list of tuples, a Python branch on a value, and a boolean mask."""

import jax.numpy as jnp
import numpy as np

EXPECT = {"kind": [], "parameters": {"0/0": "flowing", "1/1": "flowing"}}


def loss(layers, x, y):
    for w, b in layers:
        x = jnp.tanh(np.float32(0.5) * jnp.dot(x, w) + b)
    errors = (x[:, 0] - y)[x[:, 0] > -2]
    if errors.max() > 100:
        errors = errors / 100
    return jnp.array([jnp.mean(errors**2), 1e-3 * jnp.sum(layers[0][0] ** 2)]).sum()


def build():
    random = np.random.default_rng(0)
    layers = [(random.normal(size=(3, 4)), np.zeros(4)), (random.normal(size=(4, 1)), np.zeros(1))]
    return loss, (layers, random.normal(size=(6, 3)), random.normal(size=6)), {}
