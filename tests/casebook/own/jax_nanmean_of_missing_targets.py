"""Missing targets are skipped with nanmean: the loss is finite and the gradients are not."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

EXPECT = {"kind": ["nonfinite_forward", "nonfinite_backward"], "parameters": {"params/Dense_0/kernel": "nonfinite"}}


def draw(seed, *shape):
    return jnp.asarray(0.7 * np.random.default_rng(seed).normal(size=shape), jnp.float32)


class Regressor(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(2)(x)


def build():
    model, x = Regressor(), draw(0, 5, 3)

    def loss(variables, y):
        errors = (model.apply(variables, x) - y) ** 2  # culprit
        return jnp.nanmean(errors)

    return loss, (model.init(jax.random.key(0), x), draw(1, 5, 2).at[3, 1].set(jnp.nan)), {}
