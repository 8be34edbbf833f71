"""A hand-written update builds the new dict with the old bias."""

import jax
import jax.numpy as jnp
import numpy as np

EXPECT = {"kind": ["not_optimized"], "parameters": {"w": "flowing", "b": "flowing"}, "own_backward": True}


def draw(seed, *shape):
    return jnp.asarray(0.7 * np.random.default_rng(seed).normal(size=shape), jnp.float32)


def loss(params, x, y):
    return jnp.mean((x @ params["w"] + params["b"] - y) ** 2)


def build():
    start = {"w": draw(0, 3), "b": jnp.array(0.5)}

    def train():
        params = start
        for _ in range(100):
            gradients = jax.grad(loss)(params, draw(1, 8, 3), draw(2, 8))
            params = {"w": params["w"] - 0.1 * gradients["w"], "b": params["b"]}

    return train, (), {"wrt": start}
