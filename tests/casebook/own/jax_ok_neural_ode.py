"""Healthy: odeint, whose while loop is inside a custom rule, with dynamics that close over the parameters."""

import jax.numpy as jnp
import numpy as np
from jax.experimental.ode import odeint

EXPECT = {"kind": [], "parameters": {"w": "flowing", "start": "flowing"}}


def draw(seed, *shape):
    return jnp.asarray(0.7 * np.random.default_rng(seed).normal(size=shape), jnp.float32)


def loss(params, times):
    path = odeint(lambda y, t: jnp.tanh(y @ params["w"]), params["start"], times, rtol=1e-4, atol=1e-4)
    return jnp.mean((path - 1.0) ** 2)


def build():
    return loss, ({"w": draw(0, 2, 2), "start": draw(1, 2)}, jnp.linspace(0.0, 1.0, 4)), {}
