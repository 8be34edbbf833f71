"""Gauss-Newton takes the Jacobian of distances to anchors, and starts on one of them."""

import jax
import jax.numpy as jnp
import numpy as np

EXPECT = {"kind": ["nonfinite_backward"], "parameters": {}, "own_backward": True}


ANCHORS = np.array([[0.0, 0.0], [3.0, 0.0], [0.0, 4.0]], np.float32)


def residuals(position):
    return jnp.sqrt(jnp.sum((ANCHORS - position) ** 2, axis=1)) - 2.5  # culprit


def build():
    return lambda: jax.jacrev(residuals)(jnp.zeros(2)), (), {}
