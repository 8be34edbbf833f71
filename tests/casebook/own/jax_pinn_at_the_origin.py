"""A physics-informed loss differentiates a radial network at r = 0."""

import jax
import jax.numpy as jnp
import numpy as np

EXPECT = {"kind": ["nonfinite_backward", "nonfinite_forward"], "parameters": {"w": "nonfinite"}}


def draw(seed, *shape):
    return jnp.asarray(0.7 * np.random.default_rng(seed).normal(size=shape), jnp.float32)


def field(params, point):
    radius = jnp.sqrt(jnp.sum(point**2))  # culprit
    return jnp.tanh(radius * params["w"]) @ params["v"]


def residual(params, points):
    slopes = jax.vmap(jax.grad(field, argnums=1), (None, 0))(params, points)
    return jnp.mean((jnp.sum(slopes**2, axis=-1) - 1.0) ** 2)


def build():
    return residual, ({"w": draw(0, 5), "v": draw(1, 5)}, draw(2, 6, 2).at[0].set(0.0)), {}
