"""A long run lets its arrays go, and loses no finding by that."""

from queue import SimpleQueue

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from contract.jax_dialect import flax_nnx
from support.cases import Case, alarms, cases_of
from support.lean import turn_lean

import gradviz
from gradviz.backends.jax.holds import JaxHolds
from gradviz.record.keeping import keeper

ROWS, WIDTH = 12, 8
RANDOM = np.random.default_rng(0)
WEIGHTS = [jnp.asarray(RANDOM.standard_normal((WIDTH, WIDTH)) / 3, jnp.float32) for _ in range(2)]
BATCHES = RANDOM.uniform(1, 2, (40, ROWS, WIDTH)).astype(np.float32)
QUICK_CASES = ("given/jax_where_trap", "given/jax_apply_updates_result_dropped")


@pytest.fixture(autouse=True)
def _lean(monkeypatch):
    turn_lean(monkeypatch)
    monkeypatch.setattr(keeper, "WAITING", 0)


def slow(value):
    return pytest.param(value, marks=pytest.mark.slow)


def loss(weights, x):
    return (jnp.tanh(jnp.log(x) @ weights[0]) @ weights[1]).mean()


def descend(weights, gradients):
    return jax.tree.map(lambda weight, gradient: weight - 0.01 * gradient, weights, gradients)


def evaluation(weights, batches):
    for x in batches:
        float(loss(weights, jnp.asarray(x)))
    return descend(weights, jax.grad(loss)(weights, jnp.asarray(batches[0])))


def rollout(weights, batches):
    state = jnp.asarray(batches[0])
    for _ in batches:
        state = 2 + jnp.tanh(state @ weights[0])
    return descend(weights, jax.grad(loss)(weights, state))


def accumulation(weights, batches):
    total = jax.tree.map(jnp.zeros_like, weights)
    for x in batches:
        total = jax.tree.map(jnp.add, total, jax.grad(loss)(weights, jnp.asarray(x)))
    return descend(weights, jax.tree.map(lambda each: each / len(batches), total))


def scanned_accumulation(weights, batches):
    def add(total, x):
        return jax.tree.map(jnp.add, total, jax.grad(loss)(weights, x)), None

    total, _ = jax.lax.scan(add, jax.tree.map(jnp.zeros_like, weights), batches)
    return descend(weights, jax.tree.map(lambda each: each / len(batches), total))


def checkpointed_loss(weights, batches):
    return jax.lax.map(jax.checkpoint(lambda x: loss(weights, x)), batches).mean()


def checkpointed_accumulation(weights, batches):
    return descend(weights, jax.grad(checkpointed_loss)(weights, batches))


def peak_of(function, count, monkeypatch):
    """The most activations, weights and gradients that were alive before any op or derivative of a check."""
    counts, tidy = [], keeper.Keeper.tidy

    def counting(self):
        counts.append(sum(array.ndim == 2 for array in jax.live_arrays()))
        tidy(self)

    with monkeypatch.context() as patches:
        patches.setattr(keeper.Keeper, "tidy", counting)
        report = gradviz.check(function, WEIGHTS, BATCHES[:count], compiled=False)
    assert report.ok, str(report)
    report.close()
    return max(counts) - counts[0]


@pytest.mark.parametrize("function", [evaluation, rollout, accumulation, scanned_accumulation])
def test_memory_does_not_grow_with_the_run(function, monkeypatch):
    assert peak_of(function, 16, monkeypatch) <= peak_of(function, 8, monkeypatch)


def test_checkpointed_blocks_are_not_kept(monkeypatch):
    lean = peak_of(checkpointed_accumulation, 16, monkeypatch)
    monkeypatch.setattr(keeper, "BUDGET", 2**30)
    assert lean < peak_of(checkpointed_accumulation, 16, monkeypatch) / 3


@pytest.mark.parametrize(
    "function", [accumulation, *map(slow, [scanned_accumulation, checkpointed_accumulation, checkpointed_loss])]
)
def test_a_nan_in_the_40th_micro_batch_is_located_as_if_all_were_kept(function, monkeypatch):
    batches = BATCHES.copy()
    batches[39, 2, 1] = -1
    (lean,) = alarms(gradviz.check(function, WEIGHTS, batches))
    monkeypatch.setattr(keeper, "BUDGET", 2**30)
    (kept,) = alarms(gradviz.check(function, WEIGHTS, batches))
    assert (lean.kind, lean.source.line) == ("nonfinite_forward", loss.__code__.co_firstlineno + 1)
    assert lean.message == kept.message


@pytest.mark.parametrize("function", [accumulation, checkpointed_accumulation])
def test_the_update_is_the_plain_one(function):
    report = gradviz.check(function, WEIGHTS, BATCHES[:8])
    pairs = zip(WEIGHTS, function(WEIGHTS, BATCHES[:8]), strict=True)
    moved = [np.linalg.norm(new - old) / np.linalg.norm(old) for old, new in pairs]
    assert report.ok and not report.unchecked
    assert [each.change for each in report.parameters.values()] == pytest.approx(moved, rel=1e-3)


def test_a_returned_loss_over_many_batches_is_differentiated():
    def total(weights):
        return sum(loss(weights, jax.lax.stop_gradient(jnp.asarray(x) + 0)) for x in BATCHES[:10])

    found = [each.norm for each in gradviz.check(total, WEIGHTS).parameters.values()]
    assert found == pytest.approx(list(map(np.linalg.norm, jax.grad(total)(WEIGHTS))), rel=1e-4)


def test_a_pass_computes_each_value_again_only_a_few_times(monkeypatch):
    def recurrent(weights, xs):
        _, states = jax.lax.scan(lambda h, row: (jnp.tanh(h @ weights[1] + row),) * 2, xs[0], xs @ weights[0])
        return states.mean()

    steps, recompute = [], JaxHolds.recompute
    monkeypatch.setattr(JaxHolds, "recompute", lambda self, step: steps.append(step.id) or recompute(self, step))
    report = gradviz.check(recurrent, WEIGHTS, BATCHES, compiled=False)
    assert report.ok and 0 < len(steps) < 4 * len(report.nodes)


def test_a_pullback_works_after_other_passes():
    found = SimpleQueue()  # a list would be put back

    def late(weights):
        _, pullback = jax.vjp(lambda weights: loss(weights, jnp.asarray(BATCHES[9])), weights)
        accumulation(weights, BATCHES[:8])
        found.put(pullback(1.0))

    gradviz.check(late, WEIGHTS)
    late(WEIGHTS)
    np.testing.assert_allclose(found.get_nowait(), found.get_nowait(), rtol=1e-5)


@pytest.mark.parametrize(
    "path",
    [pytest.param(*c.values, id=c.id, marks=[pytest.mark.slow] * (c.id not in QUICK_CASES)) for c in cases_of("jax")],
)
def test_case_when_lean(path, tmp_path):
    if "import nnx" in path.read_text():
        flax_nnx()
    Case(path, tmp_path).assert_passes()


def test_a_returned_loss_over_many_batches_is_still_differentiated():
    w = jnp.linspace(-1, 1, 8)

    def loss(w):
        batches = (jnp.asarray(np.random.default_rng(seed).normal(size=(16, 8)), jnp.float32) for seed in range(40))
        return sum(jnp.mean(jnp.tanh(batch @ w) ** 2) for batch in batches)

    (parameter,) = gradviz.check(loss, w).parameters.values()
    assert parameter.norm == pytest.approx(float(jnp.linalg.norm(jax.grad(loss)(w))), rel=1e-4)
