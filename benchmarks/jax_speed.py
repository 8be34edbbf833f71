"""The whole of a check, and of a toggle, against eager `jax.grad`."""

from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from _timing import ratios, seconds

import gradviz

KEY = jax.random.key(0)
ROUNDS = 9


class Transformer(nn.Module):
    width: int = 128
    vocabulary: int = 1000

    @nn.compact
    def __call__(self, tokens):
        x, mask = nn.Embed(self.vocabulary, self.width)(tokens), nn.make_causal_mask(tokens)
        for _ in range(4):
            x += nn.MultiHeadAttention(4)(nn.LayerNorm()(x), mask=mask)
            x += nn.Dense(self.width)(nn.gelu(nn.Dense(4 * self.width)(nn.LayerNorm()(x))))
        return nn.Dense(self.vocabulary)(nn.LayerNorm()(x))


def transformer():
    model, tokens = Transformer(), jax.random.randint(KEY, (8, 64), 0, 1000)

    def loss(params, tokens):
        logits = model.apply(params, tokens)
        return optax.softmax_cross_entropy_with_integer_labels(logits[:, :-1], tokens[:, 1:]).mean()

    return loss, jax.jit(model.init)(KEY, tokens), tokens


def mlp(width, batch):
    def loss(layers, x):
        for w, b in layers:
            x = jax.nn.relu(x @ w + b)
        return jnp.mean((x - 1) ** 2)

    weights = jax.random.normal(KEY, (4, width, width)) / width**0.5
    return loss, [(w, jnp.zeros(width)) for w in weights], jax.random.normal(KEY, (batch, width))


MODELS = {"transformer": transformer, "MLP, 4 × 512": partial(mlp, 512, 128), "MLP, 4 × 16": partial(mlp, 16, 8)}


def measure_check(name, loss, params, batch):
    def plain():
        return jax.block_until_ready(jax.grad(loss)(params, batch))

    cold = seconds(plain), seconds(lambda: gradviz.check(loss, params, batch).assert_ok())
    report = gradviz.check(loss, params, batch)
    first = next(node.id for node in report.nodes.values() if node.op in ("dot_general", "matmul"))
    actions = {
        "toggle": lambda: report.rerun(stop=[first]),  # which leaves nearly all of the pass to be done
        "check": lambda: gradviz.check(loss, params, batch).close(),
        "own grad": lambda: gradviz.check(plain).close(),
    }
    base, times = ratios(plain, actions, rounds=ROUNDS)
    shown = ", ".join(f"{action} {ratio:.2f}×" for action, ratio in times.items())
    print(f"{name}: eager grad {base * 1e3:.1f} ms; {shown}; first calls {cold[0]:.1f} s, then {cold[1]:.1f} s")


def main():
    for name, build in MODELS.items():
        measure_check(name, *build())


if __name__ == "__main__":
    main()
