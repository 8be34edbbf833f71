"""Unchanged JAX programs under `--watch`. The oracle is the same program, unwatched and ended before the bad step."""

import os
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from contract.jax_dialect import flax_nnx
from support.watched import run_plain, run_watched

SET_UP = """
import jax, jax.numpy as jnp, numpy as np, optax
data = np.random.default_rng(0).uniform(0.5, 2, (70, 4, 3)).astype("float32")
data[63, 2, 1] = -1
data = data[:{count}]
def error(predict, x):
    features = jnp.log(x)
    return jnp.mean((predict(features) - 1) ** 2)
"""
PLAIN = """
params = jax.jit(lambda key: dict(w=jax.random.normal(key, (3,)), b=jnp.zeros(())))(jax.random.key(0))
def loss(params, x):
    return error(lambda h: h @ params["w"] + params["b"], x)
before = jax.jit(loss)(params, -data[0])  # an evaluation may be NaN
"""
PROGRAMS = {
    "eager": PLAIN
    + """
for x in data:
    gradients = jax.grad(loss)(params, x)
    params = jax.tree.map(lambda p, g: p - 0.01 * g, params, gradients)
    saved = params
""",
    "jitted apart": PLAIN
    + """
adam = optax.adam(0.01)
moments, gradient = adam.init(params), jax.jit(jax.grad(loss))
@jax.jit
def update(params, moments, gradients):
    updates, moments = adam.update(gradients, moments)
    return optax.apply_updates(params, updates), moments
for x in data:
    params, moments = update(params, moments, gradient(params, x))
    saved = params
""",
    "accumulating": PLAIN
    + """
gradient = jax.jit(jax.grad(loss))
for x in data:
    parts = []
    for shift in (9, 0):
        parts.append(gradient(params, x + shift))
    params = jax.tree.map(lambda p, *g: p - 0.01 * sum(g), params, *parts)
    saved = params
""",
    "attacking": PLAIN
    + """
by_weights, by_inputs = jax.jit(jax.grad(loss)), jax.jit(jax.grad(loss, 1))
for x in data:
    for _ in range(3):
        x = x + 0.01 * jnp.sign(jnp.nan_to_num(by_inputs(params, x)))
    params = jax.tree.map(lambda p, g: p - 0.01 * g, params, by_weights(params, x))
    saved = params
""",
    "train state": """
import flax.linen as nn
from flax.training.train_state import TrainState
net = nn.Dense(1)
state = TrainState.create(apply_fn=net.apply, params=net.init(jax.random.key(0), data[0]), tx=optax.adamw(0.01))
def step(state, x):
    value, gradients = jax.value_and_grad(lambda p: error(lambda h: state.apply_fn(p, h), x))(state.params)
    return state.apply_gradients(grads=gradients), value
step = jax.jit(step, donate_argnums=0)
for epoch in np.split(data, range(10, len(data), 10)):
    for x in epoch:
        state, value = step(state, x)
        saved = state
""",
    "nnx": """
from flax import nnx
model = nnx.Linear(3, 1, rngs=nnx.Rngs(0))
optimizer = nnx.Optimizer(model, optax.adam(0.01), wrt=nnx.Param)
@nnx.jit
def step(model, optimizer, x):
    optimizer.update(model, nnx.grad(error)(model, x))
saved = model, optimizer
for x in data:
    step(model, optimizer, x)
""",
    "equinox": """
import equinox as eqx
model, adam = eqx.nn.MLP(3, 1, 4, 1, key=jax.random.key(0)), optax.adam(0.01)
moments = adam.init(eqx.filter(model, eqx.is_array))
@eqx.filter_jit
def step(model, moments, x):
    updates, moments = adam.update(eqx.filter_grad(lambda model: error(jax.vmap(model), x))(model), moments)
    return eqx.apply_updates(model, updates), moments
for x in data:
    model, moments = step(model, moments, x)
    saved = eqx.filter(model, eqx.is_array), moments
""",
}
QUICK = ("eager", "train state")


@pytest.mark.parametrize("name", [n if n in QUICK else pytest.param(n, marks=pytest.mark.slow) for n in PROGRAMS])
def test_a_late_bad_batch_leaves_the_very_weights_of_the_step_before(name):
    if name == "nnx":
        flax_nnx()
    out = run_watched(SET_UP.format(count=70) + PROGRAMS[name])
    plain = run_plain(SET_UP.format(count=63) + PROGRAMS[name])
    assert (out.bad_step.step, out.culprit) == (63, "features = jnp.log(x)")
    assert name == "attacking" or "`x[2]`" in out.bad_step.report.findings[0].message  # there `x` is a parameter
    for ours, theirs in zip(jax.tree.leaves(out.names["saved"]), jax.tree.leaves(plain["saved"]), strict=True):
        np.testing.assert_array_equal(ours, theirs)


BARE_LOOP = """
import jax, jax.numpy as jnp, numpy as np, optax
data = np.random.RandomState(0).rand(30, 8, 4).astype("float32") + 0.1
data[5, 3, 1] = {number}
adam = optax.adam(0.01)
def loss(w, x):
    return jnp.mean((jnp.sqrt(x * jnp.exp(w)) - 1) ** 2)
def step(state, x):
    value, gradient = jax.value_and_grad(loss)(state[0], x)
    updates, moments = adam.update(gradient, state[1])
    return (state[0] + updates * np.random.uniform(1, 2), moments), value
np.random.seed(0)
state = jnp.ones(4), adam.init(jnp.ones(4))
for epoch in range(2):
    state = {loop}
drawn = np.random.uniform()
"""
LOOPS = [
    "jax.lax.scan(step, state, data)[0]",
    "jax.lax.fori_loop(0, jnp.array(30), lambda at, state: step(state, jnp.asarray(data)[at])[0], state)",
]


@pytest.mark.parametrize("loop", [LOOPS[0], pytest.param(LOOPS[1], marks=pytest.mark.slow)])
def test_a_compiled_loop_outside_jit_keeps_its_bits_and_is_replayed_up_to_its_fault(loop):
    healthy = BARE_LOOP.format(number=1, loop=loop)
    out, plain = run_watched(healthy), run_plain(healthy)
    assert (out.steps, out.names["drawn"]) == (2, plain["drawn"])
    jax.tree.map(np.testing.assert_array_equal, out.names["state"], plain["state"])
    out = run_watched(BARE_LOOP.format(number=-1, loop=loop))
    assert out.bad_step.step == 0 and "jnp.sqrt" in out.culprit and "drawn" not in out.names


def test_keras_fit():
    script = Path(__file__).with_name("watched_fit.py")
    environment = os.environ | {"KERAS_BACKEND": "jax"}
    done = subprocess.run([sys.executable, script], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
