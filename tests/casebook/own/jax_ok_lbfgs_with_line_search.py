"""Healthy: Optax's L-BFGS, whose line search takes gradients inside a while loop."""

import jax.numpy as jnp
import numpy as np
import optax

EXPECT = {"kind": [], "parameters": {}, "own_backward": True}


def draw(seed, *shape):
    return jnp.asarray(0.7 * np.random.default_rng(seed).normal(size=shape), jnp.float32)


def valley(w):
    return jnp.sum(10 * (w[1:] - w[:-1] ** 2) ** 2 + (1 - w[:-1]) ** 2)


def minimise(w):
    optimizer = optax.lbfgs(memory_size=2)
    state, value_and_grad = optimizer.init(w), optax.value_and_grad_from_state(valley)
    for _ in range(50):
        value, gradient = value_and_grad(w, state=state)
        updates, state = optimizer.update(gradient, state, w, value=value, grad=gradient, value_fn=valley)
        w = optax.apply_updates(w, updates)
    return w


def build():
    return minimise, (draw(0, 3),), {}
