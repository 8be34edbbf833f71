"""Healthy: Flax's LSTM over padded sequences, under a step that skips bad updates."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

EXPECT = {"kind": [], "parameters": {}, "own_backward": True}


class Reader(nn.Module):
    @nn.compact
    def __call__(self, tokens, lengths):
        rnn = nn.RNN(nn.OptimizedLSTMCell(4), return_carry=True)
        (_, last), _ = rnn(nn.Embed(9, 4)(tokens), seq_lengths=lengths)
        return nn.Dense(1)(last)[:, 0]


def build():
    model, tokens, lengths = Reader(), jnp.arange(24).reshape(3, 8) % 9, jnp.array([8, 3, 5])
    params = model.init(jax.random.key(0), tokens, lengths)
    optimizer = optax.apply_if_finite(optax.adam(1e-2), 3)

    @jax.jit
    def step(params, state):
        loss = lambda p: optax.sigmoid_binary_cross_entropy(model.apply(p, tokens, lengths), jnp.array([0.0, 1, 1])).mean()
        updates, state = optimizer.update(jax.grad(loss)(params), state)
        return optax.apply_updates(params, updates), state

    return step, (params, optimizer.init(params)), {}
