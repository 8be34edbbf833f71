"""A policy's log deviation starts outside the range that it is clipped to, and stays there."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

EXPECT = {"kind": ["zero_gradient"], "parameters": {"log_std": "zero", "mean/kernel": "flowing"}}


def draw(seed, *shape):
    return jnp.asarray(0.7 * np.random.default_rng(seed).normal(size=shape), jnp.float32)


class Policy(nnx.Module):
    def __init__(self, rngs):
        self.mean = nnx.Linear(3, 2, rngs=rngs)
        self.log_std = nnx.Param(jnp.full(2, 3.0))

    def __call__(self, x):
        return self.mean(x), jnp.clip(self.log_std[...], -5, 2)  # culprit


def loss(policy, x, actions):
    mean, log_std = policy(x)
    return -jax.scipy.stats.norm.logpdf(actions, mean, jnp.exp(log_std)).mean()


def build():
    return loss, (Policy(nnx.Rngs(0)), draw(0, 5, 3), draw(1, 5, 2)), {}
