"""The second derivative of a ReLU network is zero everywhere, so the residual trains nothing."""

import jax
import jax.numpy as jnp
import numpy as np

EXPECT = {"kind": ["zero_gradient", "non_differentiable", "unused"], "parameters": {"w": "zero", "v": "zero"}}


def draw(seed, *shape):
    return jnp.asarray(0.7 * np.random.default_rng(seed).normal(size=shape), jnp.float32)


def loss(params, points):
    def u(x):
        return jax.nn.relu(x * params["w"] + params["b"]) @ params["v"]  # culprit

    curvature = jax.vmap(jax.grad(jax.grad(u)))(points)  # culprit
    return jnp.mean((curvature + jnp.sin(points)) ** 2)


def build():
    return loss, ({"w": draw(0, 8), "b": draw(1, 8), "v": draw(2, 8)}, jnp.linspace(0.1, 1, 5)), {}
