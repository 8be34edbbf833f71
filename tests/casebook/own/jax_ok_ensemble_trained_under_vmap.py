"""Healthy: three seeds are trained at once, by a scan under vmap."""

import jax
import jax.numpy as jnp
import numpy as np

EXPECT = {"kind": [], "parameters": {}, "own_backward": True}


def draw(seed, *shape):
    return jnp.asarray(0.7 * np.random.default_rng(seed).normal(size=shape), jnp.float32)


def train(key, x, y):
    def step(w, _):
        loss, gradient = jax.value_and_grad(lambda w: jnp.mean((jnp.tanh(x @ w) - y) ** 2))(w)
        return w - 0.1 * gradient, loss

    return jax.lax.scan(step, jax.random.normal(key, (3,)), length=200)


def build():
    keys, x, y = jax.random.split(jax.random.key(0), 3), draw(0, 6, 3), draw(1, 6)
    return lambda: jax.vmap(train, (0, None, None))(keys, x, y), (), {}
