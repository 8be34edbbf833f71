"""Training is one scan, and the policy's loss uses only the sampled actions."""

import jax
import jax.numpy as jnp
import numpy as np

EXPECT = {"kind": ["non_differentiable"], "parameters": {"policy": "zero"}, "own_backward": True}


def draw(seed, *shape):
    return jnp.asarray(0.7 * np.random.default_rng(seed).normal(size=shape), jnp.float32)


def loss(params, key, observations):
    actions = jax.random.categorical(key, observations @ params["policy"])  # culprit
    return jnp.mean((actions - 1.0) ** 2)


def build():
    start = {"policy": draw(0, 3, 4)}

    def step(params, key):
        value, gradients = jax.value_and_grad(loss)(params, key, draw(1, 6, 3))
        return jax.tree.map(lambda p, g: p - 0.1 * g, params, gradients), value

    return lambda: jax.lax.scan(step, start, jax.random.split(jax.random.key(0), 500)), (), {"wrt": start}
