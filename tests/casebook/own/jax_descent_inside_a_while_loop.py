"""The optimiser runs inside while_loop until it converges, on an entropy with a probability of zero."""

import jax
import jax.numpy as jnp

EXPECT = {"kind": ["nonfinite_forward"], "parameters": {}, "own_backward": True}


def negative_entropy(p):
    return jnp.sum(p * jnp.log(p))  # culprit


def minimise(p):
    def step(state):
        p, count = state
        return p - 0.01 * jax.grad(negative_entropy)(p), count + 1

    return jax.lax.while_loop(lambda state: state[1] < 500, step, (p, 0))[0]


def build():
    return minimise, (jnp.array([0.5, 0.5, 0.0]),), {}
