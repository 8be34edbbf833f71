"""A hand-written class differentiates its argument, and predicts with its attribute."""

import jax
import jax.numpy as jnp
import numpy as np

EXPECT = {"kind": ["unused", "not_recorded"], "parameters": {}, "own_backward": True}


def draw(seed, *shape):
    return jnp.asarray(0.7 * np.random.default_rng(seed).normal(size=shape), jnp.float32)


class Line:
    def __init__(self):
        self.params = {"slope": jnp.array(0.3), "offset": jnp.array(0.1)}

    def predict(self, x):
        return self.params["slope"] * x + self.params["offset"]

    def loss(self, params, x, y):
        return jnp.mean((self.predict(x) - y) ** 2)

    def step(self, x, y):
        gradients = jax.grad(self.loss)(self.params, x, y)
        self.params = jax.tree.map(lambda p, g: p - 0.1 * g, self.params, gradients)


def build():
    return Line().step, (draw(0, 6), draw(1, 6)), {}
