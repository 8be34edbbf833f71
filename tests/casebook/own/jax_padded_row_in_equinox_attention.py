"""One sequence of the batch is all padding, and its scores are all -inf."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

EXPECT = {"kind": ["nonfinite_forward"], "parameters": {"value/weight": "nonfinite"}, "own_backward": True}


def draw(seed, *shape):
    return jnp.asarray(0.7 * np.random.default_rng(seed).normal(size=shape), jnp.float32)


class Pool(eqx.Module):
    query: jax.Array
    value: eqx.nn.Linear

    def __call__(self, tokens, is_real):
        scores = jnp.where(is_real, tokens @ self.query, -jnp.inf)  # culprit
        weights = jax.nn.softmax(scores)  # culprit
        return self.value(weights @ tokens)


@eqx.filter_jit
@eqx.filter_value_and_grad
def loss(model, tokens, is_real):
    return jnp.mean(jax.vmap(model)(tokens, is_real) ** 2)


def build():
    model = Pool(draw(0, 4), eqx.nn.Linear(4, 2, key=jax.random.key(0)))
    return loss, (model, draw(1, 3, 5, 4), jnp.arange(5) < jnp.array([[5], [0], [2]])), {}
