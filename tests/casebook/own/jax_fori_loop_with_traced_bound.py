"""A fori_loop whose bound is a jitted argument is a while loop, which jax.grad refuses."""

import jax
import jax.numpy as jnp
import numpy as np

EXPECT = {"kind": ["no_gradient_defined"], "parameters": {}, "raises": "ValueError", "own_backward": True}


def draw(seed, *shape):
    return jnp.asarray(0.7 * np.random.default_rng(seed).normal(size=shape), jnp.float32)


def loss(params, x, count):
    state = jax.lax.fori_loop(0, count, lambda _, h: jnp.tanh(h @ params["w"]), x)  # culprit
    return jnp.sum(state**2)


def build():
    return jax.jit(jax.grad(loss)), ({"w": draw(0, 3, 3)}, draw(1, 2, 3), 4), {}
