"""A hand-written rule for a cube returns 2x squared."""

import jax
import jax.numpy as jnp
import numpy as np

EXPECT = {"kind": ["wrong_gradient"], "parameters": {"w": "flowing"}}


def draw(seed, *shape):
    return jnp.asarray(0.7 * np.random.default_rng(seed).normal(size=shape), jnp.float32)


@jax.custom_vjp
def cube(x):
    return x**3


cube.defvjp(lambda x: (cube(x), x), lambda x, upstream: (2 * x**2 * upstream,))


def loss(params, x):
    return jnp.mean(jax.vmap(cube)(x @ params["w"]))  # culprit


def build():
    return loss, ({"w": draw(0, 3, 2)}, draw(1, 4, 3)), {"verify": True}
