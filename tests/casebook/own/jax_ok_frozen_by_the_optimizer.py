"""Healthy: Optax leaves a backbone as it is, and an adapter starts at zero."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

EXPECT = {"kind": [], "parameters": {"backbone": "flowing", "up": "flowing"}, "own_backward": True}


def draw(seed, *shape):
    return jnp.asarray(0.7 * np.random.default_rng(seed).normal(size=shape), jnp.float32)


def loss(params, x):
    return jnp.mean((jnp.tanh(x @ params["backbone"]) + x @ params["down"] @ params["up"] - 1.0) ** 2)


def build():
    params = {"backbone": draw(0, 4, 4), "down": draw(1, 4, 2), "up": jnp.zeros((2, 4))}
    labels = {"backbone": "frozen", "down": "trained", "up": "trained"}
    optimizer = optax.multi_transform({"frozen": optax.set_to_zero(), "trained": optax.adam(1e-2)}, labels)

    def step(params, state, x):
        updates, state = optimizer.update(jax.grad(loss)(params, x), state)
        return optax.apply_updates(params, updates), state

    return step, (params, optimizer.init(params), draw(2, 6, 4)), {"wrt": params}
