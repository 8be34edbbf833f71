"""Healthy: a NumPy routine behind pure_callback has a correct custom_jvp, and a print shows a value."""

import jax
import jax.numpy as jnp
import numpy as np

EXPECT = {"kind": [], "parameters": {"w": "flowing"}}


def draw(seed, *shape):
    return jnp.asarray(0.7 * np.random.default_rng(seed).normal(size=shape), jnp.float32)


def on_host(function, x):
    return jax.pure_callback(function, jax.ShapeDtypeStruct(x.shape, x.dtype), x, vmap_method="expand_dims")


@jax.custom_jvp
def sine(x):
    return on_host(np.sin, x)


sine.defjvps(lambda tangent, result, x: tangent * on_host(np.cos, x))


@jax.jit
def loss(params, x):
    waves = jax.vmap(sine)(x @ params["w"])
    jax.debug.print("largest: {}", waves.max())
    return jnp.mean(waves**2)


def build():
    return loss, ({"w": draw(0, 3, 2)}, draw(1, 4, 3)), {"verify": True}
