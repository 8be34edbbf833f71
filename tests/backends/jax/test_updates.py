"""The forms that a wrong update takes in JAX, and the healthy loops that look like them."""

import runpy

import jax
import jax.numpy as jnp
import optax
import pytest
from support.cases import alarms
from support.loops import assert_loop_gives

import gradviz

SET_UP = """
    import jax
    import jax.numpy as jnp
    import optax

    x = jax.random.normal(jax.random.key(0), (16, 4))
    params = {"w": 0.5 * x[:4], "v": 0.5 * x[4:8]}
    total, kept = jax.tree.map(jnp.zeros_like, params), []
    optimizer = {optimizer}
    state = optimizer.init(params)

    def gradients(params):
        return jax.grad(lambda p: jnp.mean((jnp.tanh(x @ p["w"]) @ p["v"] - x) ** 2))(params)  # culprit
"""
WITH_OPTAX = """
    updates, state = optimizer.update(gradients(params), state, params)  # culprit
    params = optax.apply_updates(params, updates)  # culprit
"""
OPTIMIZERS = {
    "optax.chain(optax.scale_by_adam(), optax.scale(0.01))": "step_size",
    "optax.sgd(100.0)": "step_size",
    "optax.adam(0.0)": "not_optimized",
    "optax.adamw(0.01)": None,
    "optax.sgd(0.1, momentum=0.9, nesterov=True)": None,
    "optax.adagrad(0.1)": None,
    "optax.chain(optax.apply_every(3), optax.sgd(0.1))": None,
    "optax.MultiSteps(optax.sgd(0.1), 3)": None,
    "optax.sgd(optax.linear_schedule(0.0, 0.1, 5, transition_begin=3))": None,
}
LOOPS = {
    "updates are never applied": ("not_optimized", "updates, state = optimizer.update(gradients(params), state)"),
    "the gradient is applied in their place": (
        "step_size",
        "params = optax.apply_updates(params, gradients(params))  # culprit",
    ),
    "the result gets another name": (
        "not_optimized",
        "new = jax.tree.map(lambda w, g: w - 0.1 * g, params, gradients(params))  # culprit",
    ),
    "each rate is tried from one start": (
        None,
        "kept.append(jax.tree.map(lambda w, g: w - 0.01 * (1 + turn) * g, params, gradients(params)))",
    ),
    "a sum is never reset": (
        "stale_gradient",
        """
        total = jax.tree.map(jnp.add, total, gradients(params))  # culprit
        params = jax.tree.map(lambda w, t: w - 0.1 * t, params, total)
        """,
    ),
}


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_an_optimizer(optimizer, tmp_path):
    assert_loop_gives(OPTIMIZERS[optimizer], SET_UP.replace("{optimizer}", optimizer), WITH_OPTAX, tmp_path)


@pytest.mark.parametrize("name", LOOPS)
def test_a_loop(name, tmp_path):
    kind, body = LOOPS[name]
    assert_loop_gives(kind, SET_UP.replace("{optimizer}", "optax.adam(0.01)"), body, tmp_path)


def test_the_change_is_that_of_the_weights_and_of_no_other_sum():
    start, optimizer = jnp.arange(1.0, 5.0), optax.adamw(0.1, weight_decay=0.5)

    def step():
        updates, _ = optimizer.update(jax.grad(lambda w: jnp.sum(w**2))(start), optimizer.init(start), start)
        new = optax.apply_updates(start, updates)
        return new, 0.99 * start + 0.01 * new, jnp.linalg.norm(start - new)

    [parameter] = gradviz.check(step).parameters.values()
    assert parameter.change == pytest.approx(float(step()[2] / jnp.linalg.norm(start)), rel=1e-4)


STEP = """
import types
import jax.numpy as jnp, jax, optax
def store(holder, params, updates):
    holder.params = optax.apply_updates(params, updates)
def step(params):
    updates = jax.grad(lambda p: -0.1 * jnp.sum(jnp.sin(p["w"])))(params)
    {update}
    return {result}
def once(params):
    step(params)
"""


@pytest.mark.parametrize(
    ("update", "result", "checked", "is_dropped"),
    [
        ("optax.apply_updates(params, updates)", "params", "step", True),
        ("jax.tree.map(lambda p, u: p + u, params, updates)", "None", "once", True),
        ("new = optax.apply_updates(params, updates)", "params", "step", True),
        ("new = optax.apply_updates(params, updates)", "new", "step", False),
        ("new = optax.apply_updates(params, updates)", "new", "once", False),
        ("pass", "optax.apply_updates(params, updates)", "once", False),
        ("store(types.SimpleNamespace(), params, updates)", "None", "step", False),
        ("[].append(optax.apply_updates(params, updates))", "None", "step", False),
    ],
)
def test_a_single_step_that_throws_its_update_away(update, result, checked, is_dropped, tmp_path):
    path = tmp_path / "step.py"
    path.write_text(STEP.format(update=update, result=result))
    report = gradviz.check(runpy.run_path(str(path))[checked], {"w": jnp.arange(3.0)})
    assert [(each.kind, each.source.code) for each in alarms(report)] == [("not_optimized", update)] * is_dropped
    assert ("training moves" in str(report)) is not is_dropped
