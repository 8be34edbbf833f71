"""A Q-network's stop is on the online value and not on the target, so nothing learns."""

import jax
import jax.numpy as jnp
import numpy as np

EXPECT = {"kind": ["stop_gradient"], "parameters": {"body": "zero", "head": "zero"}}


def draw(seed, *shape):
    return jnp.asarray(0.7 * np.random.default_rng(seed).normal(size=shape), jnp.float32)


def q_values(params, observations):
    return jnp.tanh(observations @ params["body"]) @ params["head"]


def loss(params, target_params, observations, later, rewards):
    target = rewards + 0.99 * q_values(target_params, later).max(axis=-1)
    chosen = jax.lax.stop_gradient(q_values(params, observations)[:, 0])  # culprit
    return jnp.mean((chosen - target) ** 2)


def build():
    params = {"body": draw(0, 3, 8), "head": draw(1, 8, 2)}
    return jax.jit(loss), (params, params, draw(2, 5, 3), draw(3, 5, 3), draw(4, 5)), {}
