"""The shape of a beta distribution is fitted through its distribution function, which has no rule for it."""

import jax
import jax.numpy as jnp

EXPECT = {"kind": ["no_gradient_defined"], "parameters": {}, "raises": "ValueError"}


def loss(params, x, quantiles):
    fitted = jax.scipy.special.betainc(jnp.exp(params["log_a"]), 2.0, x)  # culprit
    return jnp.sum((fitted - quantiles) ** 2)


def build():
    return loss, ({"log_a": jnp.array(0.2)}, jnp.array([0.2, 0.5, 0.7]), jnp.array([0.25, 0.5, 0.75])), {}
