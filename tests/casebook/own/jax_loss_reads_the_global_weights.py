"""The loss takes `p` and uses the global `params` for one layer."""

import jax
import jax.numpy as jnp
import numpy as np

EXPECT = {"kind": ["unused", "not_recorded"], "parameters": {"inner": "zero", "outer": "flowing"}, "own_backward": True}


def draw(seed, *shape):
    return jnp.asarray(0.7 * np.random.default_rng(seed).normal(size=shape), jnp.float32)


def build():
    params = {"inner": draw(0, 3, 5), "outer": draw(1, 5)}

    def loss(p, x):
        return jnp.mean((jnp.tanh(x @ params["inner"]) @ p["outer"]) ** 2)

    return lambda: jax.grad(loss)(params, draw(2, 7, 3)), (), {"wrt": params}
