"""A learned temperature goes through math.exp inside a hand-written training step."""

import math

import jax
import jax.numpy as jnp
import numpy as np

EXPECT = {"kind": ["left_graph"], "parameters": {}, "raises": "ConcretizationTypeError", "own_backward": True}


def draw(seed, *shape):
    return jnp.asarray(0.7 * np.random.default_rng(seed).normal(size=shape), jnp.float32)


def loss(params, x):
    temperature = math.exp(params["log_temperature"])  # culprit
    return -jax.nn.log_softmax(x @ params["w"] / temperature)[:, 0].mean()


def build():
    params = {"w": draw(0, 3, 4), "log_temperature": jnp.array(0.3)}

    def step():
        gradients = jax.grad(loss)(params, draw(1, 6, 3))
        return jax.tree.map(lambda p, g: p - 0.1 * g, params, gradients)

    return step, (), {"wrt": params}
