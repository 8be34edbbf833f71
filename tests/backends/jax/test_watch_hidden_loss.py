"""Watching a jitted step that does not return its loss. The oracle is the same loop without a watcher."""

from contextlib import suppress
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradviz
from gradviz.backends.jax.watching import make_guard
from gradviz.backends.jax.watching.tapped_functions import TappedFunctions
from gradviz.record.readings import Abort, Reading, StepCall

ADAM = optax.adam(0.01)
X = np.random.default_rng(0).normal(size=(8, 6, 4)).astype("float32")
START = {"w": jnp.asarray(X[0, :4]), "b": jnp.asarray(X[1, 0])}


def loss(params, x, offset):
    """A negative `offset` makes it NaN, and no gradient."""
    errors = optax.softmax_cross_entropy_with_integer_labels(x @ params["w"] + params["b"], x.argmax(1))
    return errors.mean() + jnp.log(offset)


def step(state, x, offset, loss=loss):
    updates, moments = ADAM.update(jax.grad(loss)(state[0], x, offset), state[1])
    return optax.apply_updates(state[0], updates), moments


def in_a_scan(state, x, offset):
    return jax.lax.scan(lambda state, half: (step(state, half, offset), None), state, x.reshape(2, 3, 4))[0]


def trained(step, count):
    state = START, ADAM.init(START)
    for x in X[:count]:
        state = step(state, x, 1.0)
    return state


@pytest.fixture
def copies(monkeypatch):
    """Lists the options of each copy that runs beside a call."""
    calls, beside = [], TappedFunctions.beside
    monkeypatch.setattr(
        TappedFunctions, "beside", lambda *args, **kwargs: calls.append(kwargs) or beside(*args, **kwargs)
    )
    return calls


@pytest.mark.parametrize("function", [step, pytest.param(in_a_scan, marks=pytest.mark.slow)])
def test_a_loss_that_is_nan_by_itself_stops_the_run(function, copies):
    plain = jax.jit(function)
    watcher = gradviz.watch(plain)
    state = trained(watcher, 6)
    jax.tree.map(np.testing.assert_array_equal, state, trained(plain, 6))
    assert copies[1:] == [{"reads_only_losses": True}] * 5
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(plain(state, X[6], -1.0)))
    with pytest.raises(gradviz.BadStep, match="NaN") as caught:
        watcher(state, X[6], -1.0)
    assert caught.value.step == 6
    assert "jnp.log(offset)" in caught.value.report.findings[0].source.code


def with_loss(state, x, offset):
    value, gradients = jax.value_and_grad(loss)(state[0], x, offset)
    updates, moments = ADAM.update(gradients, state[1])
    return (optax.apply_updates(state[0], updates), moments), value


def running_total(state, total, x, offset):
    state, value = with_loss(state, x, offset)
    return state, total + value * len(x)


def stacked(state, total, x, offset):
    return jax.lax.scan(lambda state, x: with_loss(state, x, offset), state, x[None])


def carried(state, total, x, offset):
    def add(both, _):
        return (both[0], both[1] + with_loss(state, x, offset)[1]), None

    state, total = jax.lax.scan(add, (state, 0.0), length=2)[0]
    return state, total / 2


def on_devices(state, total, x, offset):
    def averaged(x):
        new, value = with_loss(state, x[0], offset)
        return new, jax.lax.pmean(value, "all")

    mesh = jax.make_mesh((1,), ("all",), (jax.sharding.AxisType.Auto,))
    return jax.shard_map(averaged, mesh=mesh, in_specs=jax.P("all"), out_specs=jax.P(), check_vma=False)(x[None])


def cleaned(state, total, x, offset):
    state, value = with_loss(state, x, offset)
    return state, total + jnp.nan_to_num(value)


def only_the_last(state, total, x, offset):
    def replace(_, offset):
        return with_loss(state, x, offset)[1], None

    return state, jax.lax.scan(replace, total, jnp.array([offset, 1.0]))[0]


@pytest.mark.parametrize(
    ("function", "is_total"),
    [(running_total, True), (only_the_last, False)]
    + [
        pytest.param(each, each is not cleaned, marks=pytest.mark.slow)
        for each in (stacked, carried, on_devices, cleaned)
    ],
)
def test_the_loss_is_read_and_tested_at_every_step(function, is_total, copies):
    guard, jitted, state, total = make_guard(None, dict), jax.jit(function), trained(step, 0), jnp.zeros(())
    for x, offset in zip(X, (1.0, 1.0, 1.0, -1.0), strict=False):
        reading, expected = Reading(is_sampled=False), jax.jit(loss)(state[0], x, offset)
        with suppress(Abort), guard.around(StepCall(jitted, (state, x)), reading):
            state, total = jitted(state, total, x, offset)
        assert reading.bad_loss == (offset < 0)
        assert offset < 0 or reading.loss == pytest.approx(float(expected), rel=1e-5)
    assert not is_total or {"reads_only_losses": True} not in copies


@pytest.mark.parametrize("size", [pytest.param((), marks=pytest.mark.slow), (6, 4)])
def test_code_that_differs_from_trace_to_trace_trains_by_its_first(size):
    def run(watch):
        draws = np.random.default_rng(0)
        noisy = partial(step, loss=lambda params, x, offset: loss(params, x + draws.normal(size=size), offset))
        return trained(watch(jax.jit(noisy)), 3)

    jax.tree.map(np.testing.assert_array_equal, run(gradviz.watch), run(lambda plain: plain))
