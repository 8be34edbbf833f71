"""A whitening layer starts from the identity, whose eigenvalues repeat."""

import jax
import jax.numpy as jnp
import numpy as np

EXPECT = {"kind": ["nonfinite_backward"], "parameters": {"root": "nonfinite", "shift": "flowing"}}


def draw(seed, *shape):
    return jnp.asarray(0.7 * np.random.default_rng(seed).normal(size=shape), jnp.float32)


def loss(params, x):
    values, vectors = jnp.linalg.eigh(params["root"] @ params["root"].T)  # culprit
    white = (x - params["shift"]) @ vectors / jnp.sqrt(values)
    return jnp.mean(white**4)


def build():
    return jax.jit(loss), ({"root": jnp.eye(3), "shift": draw(0, 3)}, draw(1, 8, 3)), {}
