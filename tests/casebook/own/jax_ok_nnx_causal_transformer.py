"""Healthy: an NNX language model with causal attention and a tied embedding."""

import numpy as np
import optax
from flax import nnx

EXPECT = {"kind": [], "parameters": {"embed/embedding": "flowing", "attention/query/kernel": "flowing"}}


class Model(nnx.Module):
    def __init__(self, rngs):
        self.embed = nnx.Embed(11, 8, rngs=rngs)
        self.norm = nnx.LayerNorm(8, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(2, 8, decode=False, rngs=rngs)
        self.mix = nnx.Linear(8, 8, rngs=rngs)
        self.dropout = nnx.Dropout(0.1, rngs=rngs)

    def __call__(self, tokens):
        h = self.embed(tokens)
        h = h + self.attention(self.norm(h), mask=nnx.make_causal_mask(tokens))
        return self.embed.attend(h + self.dropout(nnx.gelu(self.mix(h))))


def loss(model, tokens):
    return optax.softmax_cross_entropy_with_integer_labels(model(tokens[:, :-1]), tokens[:, 1:]).mean()


def build():
    return loss, (Model(nnx.Rngs(0)), np.random.default_rng(0).integers(11, size=(3, 7))), {}
