"""A generator is trained to match a histogram, whose counts are flat in the samples."""

import jax
import jax.numpy as jnp

EXPECT = {"kind": ["non_differentiable", "zero_gradient"], "parameters": {"mean": "zero", "spread": "zero"}}


def loss(params, key, wanted):
    samples = params["mean"] + params["spread"] * jax.random.normal(key, (64,))
    counts, _ = jnp.histogram(samples, bins=jnp.linspace(-3, 3, 7))  # culprit
    return jnp.mean((counts / 64 - wanted) ** 2)


def build():
    return loss, ({"mean": 0.3, "spread": 1.2}, jax.random.key(0), jnp.full(6, 1 / 6)), {}
