"""Healthy: a Flax convolutional network with batch normalisation and dropout, in a donating, jitted step."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.training import train_state

EXPECT = {"kind": [], "parameters": {"Conv_0/kernel": "flowing", "Dense_0/bias": "flowing"}, "own_backward": True}


def draw(seed, *shape):
    return jnp.asarray(0.7 * np.random.default_rng(seed).normal(size=shape), jnp.float32)


class Network(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        x = nn.relu(nn.BatchNorm(use_running_average=not train)(nn.Conv(4, (3, 3))(x)))
        x = nn.max_pool(x, (2, 2), (2, 2)).reshape(len(x), -1)
        return nn.Dense(3)(nn.Dropout(0.2, deterministic=not train)(x))


@functools.partial(jax.jit, donate_argnums=0)
def step(state, statistics, x, labels, key):
    def loss(params):
        variables = {"params": params, "batch_stats": statistics}
        logits, new = state.apply_fn(variables, x, True, mutable=["batch_stats"], rngs={"dropout": key})
        accuracy = jnp.mean(logits.argmax(-1) == labels)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean(), (new, accuracy)

    (value, (new, accuracy)), gradients = jax.value_and_grad(loss, has_aux=True)(state.params)
    return state.apply_gradients(grads=gradients), new["batch_stats"], {"loss": value, "accuracy": accuracy}


def build():
    model, x = Network(), draw(0, 4, 6, 6, 1)
    variables = model.init(jax.random.key(0), x, False)
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(1e-3))
    state = train_state.TrainState.create(apply_fn=model.apply, params=variables["params"], tx=optimizer)
    return step, (state, variables["batch_stats"], x, jnp.arange(4) % 3, jax.random.key(1)), {"wrt": state.params}
