"""Healthy: a hidden Markov model in log space, where forbidden transitions are -inf."""

import jax
import jax.numpy as jnp
import numpy as np

EXPECT = {"kind": [], "parameters": {"moves": "flowing", "means": "flowing"}}


def draw(seed, *shape):
    return jnp.asarray(0.7 * np.random.default_rng(seed).normal(size=shape), jnp.float32)


def loss(params, observed):
    moves = jax.nn.log_softmax(jnp.where(jnp.eye(3, dtype=bool), -jnp.inf, params["moves"]))

    def advance(alpha, y):
        return jax.nn.logsumexp(alpha[:, None] + moves, axis=0) - (y - params["means"]) ** 2, None

    alpha, _ = jax.lax.scan(advance, jnp.log(jnp.array([0.5, 0.5, 0.0])), observed)
    return -jax.nn.logsumexp(alpha)


def build():
    return loss, ({"moves": draw(0, 3, 3), "means": draw(1, 3)}, draw(2, 12)), {}
