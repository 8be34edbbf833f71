"""Healthy: a VQ-VAE with a nearest-code argmin, two stops and a straight-through code."""

import jax
import jax.numpy as jnp
import numpy as np

EXPECT = {"kind": [], "parameters": {"encoder": "flowing", "codes": "flowing", "decoder": "flowing"}}


def draw(seed, *shape):
    return jnp.asarray(0.7 * np.random.default_rng(seed).normal(size=shape), jnp.float32)


def loss(params, x):
    stop = jax.lax.stop_gradient
    z = x @ params["encoder"]
    nearest = jnp.argmin(jnp.linalg.norm(z[:, None] - params["codes"], axis=-1), axis=1)
    code = params["codes"][nearest]
    rebuilt = (z + stop(code - z)) @ params["decoder"]
    return jnp.mean((rebuilt - x) ** 2) + jnp.mean((stop(z) - code) ** 2) + 0.25 * jnp.mean((z - stop(code)) ** 2)


def build():
    return jax.jit(loss), ({"encoder": draw(0, 4, 2), "codes": draw(1, 5, 2), "decoder": draw(2, 2, 4)}, draw(3, 8, 4)), {}
