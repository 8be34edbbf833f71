"""Per-example gradients for clipping, and one example's cosine is exactly 1."""

import jax
import jax.numpy as jnp

EXPECT = {"kind": ["nonfinite_backward"], "parameters": {"direction": "nonfinite", "offset": "flowing"}, "own_backward": True}


def loss(params, x):
    angle = jnp.arccos(x @ params["direction"])  # culprit
    return (angle - params["offset"]) ** 2


def build():
    params = {"direction": jnp.array([1.0, 0.0]), "offset": jnp.array(0.4)}
    batch = jnp.array([[0.6, 0.8], [1.0, 0.0], [0.0, 1.0]])
    return jax.jit(jax.vmap(jax.grad(loss), (None, 0))), (params, batch), {"wrt": params}
