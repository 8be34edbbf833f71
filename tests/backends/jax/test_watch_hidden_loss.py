"""Watching a jitted step that does not return its loss. The oracle is the same loop without a watcher."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradviz
from gradviz.backends.jax.watching import make_guard
from gradviz.backends.jax.watching.kernels import begins_like
from gradviz.backends.jax.watching.tapped_functions import TappedFunctions
from gradviz.record.readings import Reading, StepCall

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
    assert copies[1:] == ([] if function is step else [{"reads_only_losses": True}] * 5)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(plain(state, X[6], -1.0)))
    with pytest.raises(gradviz.BadStep, match="NaN") as caught:
        watcher(state, X[6], -1.0)
    assert caught.value.step == 6
    assert "jnp.log(offset)" in caught.value.report.findings[0].source.code


def test_the_loss_is_read_at_every_step():
    guard, jitted, state = make_guard(None, dict), jax.jit(step), trained(step, 0)
    for x in X[:3]:
        reading, expected = Reading(is_sampled=False), jax.jit(loss)(state[0], x, 1.0)
        with guard.around(StepCall(jitted, (state, x)), reading):
            state = jitted(state, x, 1.0)
        assert reading.loss == pytest.approx(float(expected), rel=1e-5)


@pytest.mark.parametrize("size", [pytest.param((), marks=pytest.mark.slow), (6, 4)])
def test_code_that_differs_from_trace_to_trace_trains_by_its_first(size):
    def run(watch):
        draws = np.random.default_rng(0)
        noisy = partial(step, loss=lambda params, x, offset: loss(params, x + draws.normal(size=size), offset))
        return trained(watch(jax.jit(noisy)), 3)

    jax.tree.map(np.testing.assert_array_equal, run(gradviz.watch), run(lambda plain: plain))


def test_kernels_differ_if_a_new_result_changes_the_fusion():
    def compiled(function):
        return jax.jit(function).lower(X[0]).compile()

    own = compiled(lambda x: jnp.exp(x) + 1)
    assert begins_like(compiled(lambda x: (jnp.exp(x) + 1, jnp.sin(x))), own)
    assert not begins_like(compiled(lambda x: (jnp.exp(x) + 1, jnp.exp(x))), own)
    assert not begins_like(compiled(lambda x: (jnp.exp(x) + 2, jnp.sin(x))), own)
