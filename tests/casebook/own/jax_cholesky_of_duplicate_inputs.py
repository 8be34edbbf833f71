"""A Gaussian process has no jitter and two equal inputs, and JAX's Cholesky gives NaN without raising."""

import jax
import jax.numpy as jnp
import numpy as np

EXPECT = {"kind": ["nonfinite_forward", "ill_conditioned"], "parameters": {"log_length": "nonfinite"}}


def draw(seed, *shape):
    return jnp.asarray(0.7 * np.random.default_rng(seed).normal(size=shape), jnp.float32)


def loss(params, x, y):
    kernel = jnp.exp(-((x[:, None] - x[None]) ** 2) / jnp.exp(params["log_length"]))
    factor = jnp.linalg.cholesky(kernel)  # culprit
    white = jax.scipy.linalg.solve_triangular(factor, y, lower=True)
    return 0.5 * white @ white + jnp.log(jnp.diag(factor)).sum()


def build():
    return loss, ({"log_length": jnp.array(0.0)}, jnp.array([0.0, 0.0, 1.0, 2.0]), draw(0, 4)), {}
