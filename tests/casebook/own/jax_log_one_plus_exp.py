"""A logistic loss written as log(1 + exp(x)) overflows on unscaled features."""

import jax
import jax.numpy as jnp
import numpy as np

EXPECT = {"kind": ["nonfinite_forward"], "parameters": {"0": "nonfinite", "1": "nonfinite"}, "own_backward": True}


def draw(seed, *shape):
    return jnp.asarray(0.7 * np.random.default_rng(seed).normal(size=shape), jnp.float32)


def loss(params, x, signs):
    w, b = params
    return jnp.mean(jnp.log(1 + jnp.exp(-signs * (x @ w + b))))  # culprit


def build():
    def train(params, x, signs):
        for _ in range(100):
            gradients = jax.grad(loss)(params, x, signs)
            params = jax.tree.map(lambda p, g: p - 0.1 * g, params, gradients)
        return params

    return train, ((draw(0, 3), 0.0), 400 * draw(1, 8, 3), jnp.sign(draw(2, 8))), {}
