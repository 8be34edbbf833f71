"""A fused scale-and-shift has a rule that returns None for the scale."""

import jax
import jax.numpy as jnp
import numpy as np

EXPECT = {"kind": ["non_differentiable", "zero_gradient", "wrong_gradient"], "parameters": {"scale": "zero", "w": "flowing"}}


def draw(seed, *shape):
    return jnp.asarray(0.7 * np.random.default_rng(seed).normal(size=shape), jnp.float32)


@jax.custom_vjp
def scaled(x, scale):
    return x * scale


scaled.defvjp(lambda x, scale: (x * scale, scale), lambda scale, upstream: (upstream * scale, None))


@jax.jit
def loss(params, x):
    return jnp.mean(scaled(x @ params["w"], params["scale"]) ** 2)  # culprit


def build():
    return loss, ({"w": draw(0, 3, 2), "scale": jnp.array([1.5, 0.5])}, draw(1, 4, 3)), {}
