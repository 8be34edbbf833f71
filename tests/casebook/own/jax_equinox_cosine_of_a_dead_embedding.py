"""An Equinox encoder normalises its output, and an all-zero padding row divides zero by zero."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

EXPECT = {"kind": ["nonfinite_forward"], "parameters": {"project/weight": "nonfinite"}, "own_backward": True}


def draw(seed, *shape):
    return jnp.asarray(0.7 * np.random.default_rng(seed).normal(size=shape), jnp.float32)


class Encoder(eqx.Module):
    project: eqx.nn.Linear

    def __call__(self, x):
        z = self.project(x)
        return z / jnp.linalg.norm(z)  # culprit


@eqx.filter_jit
@eqx.filter_value_and_grad
def loss_and_gradients(model, x, y):
    return 1 - jnp.mean(jnp.sum(jax.vmap(model)(x) * y, axis=-1))


def build():
    model = Encoder(eqx.nn.Linear(3, 4, use_bias=False, key=jax.random.key(0)))
    return loss_and_gradients, (model, draw(0, 5, 3).at[4].set(0.0), draw(1, 5, 4)), {"wrt": model}
