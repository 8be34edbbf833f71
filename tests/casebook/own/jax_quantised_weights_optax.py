"""A jitted Optax loop trains through rounded weights, and the first layer never moves."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

EXPECT = {"kind": ["non_differentiable", "zero_gradient"], "parameters": {"first": "zero", "second": "flowing"}, "own_backward": True}


def draw(seed, *shape):
    return jnp.asarray(0.7 * np.random.default_rng(seed).normal(size=shape), jnp.float32)


def build():
    params = {"first": draw(0, 4, 6), "second": draw(1, 6, 1)}
    optimizer = optax.adamw(1e-2)

    def loss(params, x, y):
        coarse = jnp.round(params["first"] * 8) / 8  # culprit
        return optax.l2_loss(jnp.tanh(x @ coarse) @ params["second"], y).mean()

    @jax.jit
    def step(params, state, x, y):
        value, gradients = jax.value_and_grad(loss)(params, x, y)
        updates, state = optimizer.update(gradients, state, params)
        return optax.apply_updates(params, updates), state, value

    def train():
        current, state = params, optimizer.init(params)
        for _ in range(5000):
            current, state, value = step(current, state, draw(2, 8, 4), draw(3, 8, 1))
            print(float(value))

    return train, (), {"wrt": params}
