"""A Spearman loss ranks the scores with a double argsort, and nothing learns."""

import jax.numpy as jnp
import numpy as np

EXPECT = {"kind": ["non_differentiable"], "parameters": {"w": "zero"}}


def draw(seed, *shape):
    return jnp.asarray(0.7 * np.random.default_rng(seed).normal(size=shape), jnp.float32)


def loss(params, x, y):
    ranks = jnp.argsort(jnp.argsort(x @ params["w"]))  # culprit
    wanted = jnp.argsort(jnp.argsort(y))
    return 1 - jnp.corrcoef(ranks, wanted)[0, 1]


def build():
    return loss, ({"w": draw(0, 3)}, draw(1, 7, 3), draw(2, 7)), {}
