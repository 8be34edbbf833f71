"""A Flax block computes its second layer from the input again, so the first one is dropped."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

EXPECT = {"kind": ["unused"], "parameters": {"params/Dense_0/kernel": "zero", "params/Dense_1/kernel": "flowing"}}


def draw(seed, *shape):
    return jnp.asarray(0.7 * np.random.default_rng(seed).normal(size=shape), jnp.float32)


class Network(nn.Module):
    @nn.compact
    def __call__(self, x):
        h = nn.relu(nn.Dense(8)(x))  # culprit
        h = nn.relu(nn.Dense(8)(x))
        return nn.Dense(3)(h)


def build():
    model, x = Network(), draw(0, 6, 4)

    def loss(variables, x, labels):
        return optax.softmax_cross_entropy_with_integer_labels(model.apply(variables, x), labels).mean()

    return loss, (model.init(jax.random.key(0), x), x, jnp.arange(6) % 3), {}
