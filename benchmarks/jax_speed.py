"""The whole of a check, and of a toggle, against eager `jax.grad`; and a watched jitted step against a plain one."""

from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from _timing import ratios, seconds

import gradviz

KEY = jax.random.key(0)
ROUNDS = 9
STEPS_PER_ROUND = 5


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


def measure_watch(name, loss, params, batch):
    optimizer = optax.adam(1e-4)

    def step(params, moments, batch):
        updates, moments = optimizer.update(jax.grad(loss)(params, batch), moments)
        return optax.apply_updates(params, updates), moments

    def training(step):
        state = jax.tree.map(jnp.copy, (params, optimizer.init(params)))

        def steps():
            nonlocal state
            for _ in range(STEPS_PER_ROUND):
                state = step(*state, batch)
            jax.block_until_ready(state)

        return steps

    for donated, kind in (((), "jitted"), ((0, 1), "donating")):
        plain = jax.jit(step, donate_argnums=donated)
        others = {"watched": training(gradviz.watch(plain)), "plain again": training(plain)}
        base, times = ratios(training(plain), others, rounds=ROUNDS)
        shown = ", ".join(f"{action} {ratio - 1:+.1%}" for action, ratio in times.items())
        print(f"{name}: {kind} step {base / STEPS_PER_ROUND * 1e3:.2f} ms; {shown}")


def main():
    for name, build in MODELS.items():
        model = build()
        measure_check(name, *model)
        measure_watch(name, *model)


if __name__ == "__main__":
    main()
