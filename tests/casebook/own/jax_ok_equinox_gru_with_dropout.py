"""Healthy: an Equinox GRU under scan and vmap, with dropout, layer normalisation and a function as a leaf."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax

EXPECT = {"kind": [], "parameters": {"cell/weight_hh": "flowing", "head/layers/0/weight": "flowing"}}


def draw(seed, *shape):
    return jnp.asarray(0.7 * np.random.default_rng(seed).normal(size=shape), jnp.float32)


class Model(eqx.Module):
    cell: eqx.nn.GRUCell
    norm: eqx.nn.LayerNorm
    dropout: eqx.nn.Dropout
    head: eqx.nn.MLP

    def __call__(self, sequence, key):
        h, _ = jax.lax.scan(lambda h, x: (self.cell(x, h), None), jnp.zeros(6), sequence)
        return self.head(self.dropout(self.norm(h), key=key))


@eqx.filter_jit
def loss(model, sequences, keys):
    return optax.sigmoid_binary_cross_entropy(jax.vmap(model)(sequences, keys), jnp.ones((3, 1))).mean()


def build():
    first, second, third = jax.random.split(jax.random.key(0), 3)
    layers = eqx.nn.GRUCell(2, 6, key=first), eqx.nn.LayerNorm(6), eqx.nn.Dropout(0.1)
    return loss, (Model(*layers, eqx.nn.MLP(6, 1, 8, 1, key=second)), draw(0, 3, 40, 2), jax.random.split(third, 3)), {}
