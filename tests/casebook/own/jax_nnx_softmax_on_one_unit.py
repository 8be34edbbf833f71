"""A binary NNX classifier ends in a softmax over its single output."""

import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

EXPECT = {"kind": ["zero_gradient"], "parameters": {"hidden/kernel": "zero", "out/bias": "zero"}, "own_backward": True}


def draw(seed, *shape):
    return jnp.asarray(0.7 * np.random.default_rng(seed).normal(size=shape), jnp.float32)


class Classifier(nnx.Module):
    def __init__(self, rngs):
        self.hidden = nnx.Linear(4, 8, rngs=rngs)
        self.out = nnx.Linear(8, 1, rngs=rngs)

    def __call__(self, x):
        return nnx.softmax(self.out(nnx.tanh(self.hidden(x))))  # culprit


@nnx.jit
def step(model, optimizer, x, y):
    loss, gradients = nnx.value_and_grad(lambda model: jnp.mean((model(x) - y) ** 2))(model)
    optimizer.update(model, gradients)
    return loss


def build():
    model = Classifier(nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param)
    return step, (model, optimizer, draw(0, 6, 4), (draw(1, 6, 1) > 0) * 1.0), {"wrt": model}
