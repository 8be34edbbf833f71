"""Healthy: the loss holds only the slope of an energy, on which the energy's offset has no bearing."""

import jax
import jax.numpy as jnp

EXPECT = {"kind": [], "parameters": {"w": "flowing", "v": "flowing", "offset": "zero"}}


def build():
    positions, forces = jax.random.normal(jax.random.key(0), (2, 5, 2))
    params = {"w": jnp.linspace(-1, 1, 8).reshape(2, 4), "v": jnp.ones((4, 1)), "offset": jnp.ones(1)}

    def loss(p):
        slope = jax.grad(lambda x: (jnp.tanh(x @ p["w"]) @ p["v"] + p["offset"]).sum())(positions)
        return jnp.mean((slope + forces) ** 2)

    return loss, (params,), {}
