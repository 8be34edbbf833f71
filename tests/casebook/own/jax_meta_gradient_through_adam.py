"""A learned learning rate is differentiated through Adam, whose root meets a gradient of exactly zero."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

EXPECT = {"kind": ["nonfinite_backward"], "parameters": {"start": "nonfinite", "log_rate": "flowing"}}


def draw(seed, *shape):
    return jnp.asarray(0.7 * np.random.default_rng(seed).normal(size=shape), jnp.float32)


def outer_loss(meta, x, y):
    adam = optax.scale_by_adam()
    w, state = meta["start"], adam.init(meta["start"])
    for _ in range(1):
        gradient = jax.grad(lambda w: jnp.mean((x @ w - y) ** 2))(w)
        direction, state = adam.update(gradient, state)  # culprit
        w = w - jnp.exp(meta["log_rate"]) * direction
    return jnp.mean((x @ w - y) ** 2)


def build():
    x = draw(0, 6, 3).at[:, 1].set(0.0)
    return outer_loss, ({"start": draw(1, 3), "log_rate": jnp.array(-2.0)}, x, draw(2, 6)), {}
