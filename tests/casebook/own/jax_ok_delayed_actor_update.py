"""Healthy: an actor is updated under cond, beside a critic with a slowly moving target."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

EXPECT = {"kind": [], "parameters": {}, "own_backward": True}


def draw(seed, *shape):
    return jnp.asarray(0.7 * np.random.default_rng(seed).normal(size=shape), jnp.float32)


def value(critic, x, action):
    return jnp.tanh(jnp.concatenate([x, action], -1) @ critic["in"]) @ critic["out"]


@jax.jit
def step(actor, critic, target, x, reward, count):
    def critic_loss(critic):
        goal = reward + 0.9 * value(target, x[::-1], jnp.tanh(x[::-1] @ actor))
        return jnp.mean((value(critic, x, jnp.tanh(x @ actor)) - goal) ** 2)

    critic = jax.tree.map(lambda p, g: p - 0.01 * g, critic, jax.grad(critic_loss)(critic))

    def improve(actor):
        return actor - 0.01 * jax.grad(lambda a: -value(critic, x, jnp.tanh(x @ a)).mean())(actor)

    actor = jax.lax.cond(count % 2 == 0, improve, lambda actor: actor, actor)
    return actor, critic, optax.incremental_update(critic, target, 0.05)


def build():
    critic = {"in": draw(0, 5, 6), "out": draw(1, 6)}
    return step, (draw(2, 3, 2), critic, critic, draw(3, 4, 3), draw(4, 4), 0), {}
