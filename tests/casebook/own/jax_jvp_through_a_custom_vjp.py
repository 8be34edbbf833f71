"""Forward mode meets a function that has only a reverse rule."""

import jax
import jax.numpy as jnp
import numpy as np

EXPECT = {"kind": ["no_gradient_defined", "backward_error"], "parameters": {}, "raises": "TypeError", "own_backward": True}


def draw(seed, *shape):
    return jnp.asarray(0.7 * np.random.default_rng(seed).normal(size=shape), jnp.float32)


@jax.custom_vjp
def clip_gradient(x):
    return x


clip_gradient.defvjp(lambda x: (x, None), lambda _, upstream: (jnp.clip(upstream, -1, 1),))


def loss(w):
    return jnp.sum(clip_gradient(jnp.sin(w)) ** 2)  # culprit


def build():
    return lambda: jax.jvp(loss, (draw(0, 3),), (draw(1, 3),)), (), {}
