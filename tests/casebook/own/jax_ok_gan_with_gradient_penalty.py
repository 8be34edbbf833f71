"""Healthy: two networks with the same leaf names take turns, and the critic has a gradient penalty."""

import jax
import jax.numpy as jnp
import numpy as np

EXPECT = {"kind": [], "parameters": {}, "own_backward": True}


def draw(seed, *shape):
    return jnp.asarray(0.7 * np.random.default_rng(seed).normal(size=shape), jnp.float32)


def network(params, x):
    return jnp.tanh(x @ params["first"]) @ params["second"]


def critic_loss(critic, generator, real, noise):
    fake = network(generator, noise)
    slopes = jax.vmap(jax.grad(lambda x: network(critic, x)[0]))(0.5 * (real + fake))
    penalty = jnp.mean((jnp.linalg.norm(slopes, axis=-1) - 1.0) ** 2)
    return network(critic, fake).mean() - network(critic, real).mean() + 10 * penalty


def descend(params, gradients):
    return jax.tree.map(lambda p, g: p - 0.01 * g, params, gradients)


def build():
    def train():
        generator = {"first": draw(0, 2, 5), "second": draw(1, 5, 3)}
        critic = {"first": draw(2, 3, 5), "second": draw(3, 5, 1)}
        for seed in range(1000):
            noise = draw(seed + 10, 6, 2)
            critic = descend(critic, jax.grad(critic_loss)(critic, generator, draw(4, 6, 3), noise))
            gradients = jax.grad(lambda g: -network(critic, network(g, noise)).mean())(generator)
            generator = descend(generator, gradients)

    return train, (), {}
