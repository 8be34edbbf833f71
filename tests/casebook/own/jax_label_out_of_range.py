"""Labels count from 1, and JAX fills the read past the last class with NaN."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

EXPECT = {"kind": ["nonfinite_forward"], "parameters": {}, "own_backward": True}


def draw(seed, *shape):
    return jnp.asarray(0.7 * np.random.default_rng(seed).normal(size=shape), jnp.float32)


def loss(params, x, labels):
    logits = x @ params["w"] + params["b"]
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()  # culprit


def build():
    params = {"w": draw(0, 4, 3), "b": jnp.zeros(3)}
    return jax.jit(jax.value_and_grad(loss)), (params, draw(1, 5, 4), jnp.array([1, 2, 3, 1, 2])), {}
