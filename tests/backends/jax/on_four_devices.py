"""Tests that need four host devices. `test_fresh_process.py` runs them, since JAX fixes the number when it starts."""

import gc
from contextlib import nullcontext

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from support.cases import alarms

import gradviz
from gradviz.backends.jax import internals, reductions
from gradviz.backends.jax.meter import Meter
from gradviz.record.device_meter import Reductions
from gradviz.record.keeping import keeper
from gradviz.trace.stats import Stats

WIDTH = 64
RANDOM = np.random.default_rng(0).standard_normal((8, 128))


def slow(value):
    return pytest.param(value, marks=pytest.mark.slow)


class Layout:
    """Puts weights and batches on a second device, or on a mesh of four."""

    def __init__(self, name):
        kind = {"automatic": AxisType.Auto, "explicit": AxisType.Explicit}.get(name)
        self.mesh = None if kind is None else jax.make_mesh((4,), ("rows",), axis_types=(kind,))

    def put(self, array, *spec):
        place = jax.devices()[1] if self.mesh is None else NamedSharding(self.mesh, PartitionSpec(*spec))
        return jax.device_put(array, place)

    def set(self):
        return nullcontext() if self.mesh is None else jax.set_mesh(self.mesh)

    def problem(self):
        random = np.random.default_rng(0)
        weights = [random.standard_normal((WIDTH, WIDTH), np.float32) / 8 for _ in range(3)]
        return self.put(weights), self.put(random.standard_normal((16, WIDTH), np.float32), "rows")


@pytest.fixture(params=[slow("second device"), slow("automatic"), "explicit"])
def layout(request):
    return Layout(request.param)


@pytest.fixture(params=[slow("kept"), "lean"])
def _either_budget(request, monkeypatch):
    if request.param == "lean":
        monkeypatch.setattr(keeper, "DEVICE_BUDGET", 0)


def model(weights, x, between=lambda h: h):
    for weight in weights[:-1]:
        x = jnp.tanh(x @ weight)
    return between(x) @ weights[-1]


def loss(weights, x, between=lambda h: h):
    return (model(weights, x, between) ** 2).mean()


@jax.jit
def step(weights, x):
    return jax.tree.map(lambda weight, gradient: weight - 0.1 * gradient, weights, jax.grad(loss)(weights, x))


def norms(report):
    return [parameter.norm for parameter in report.parameters.values()]


def plain_norms(function, *args):
    return pytest.approx([np.linalg.norm(each) for each in jax.grad(function)(*args)], rel=1e-4)


def with_elements(*elements):
    array = RANDOM.copy()
    array[3, 5 : 5 + len(elements)] = elements
    return array.astype(np.float32)


ARRAYS = {
    "ordinary": with_elements(0.0, -0.0),
    "nan": with_elements(np.nan, np.inf),
    "inf": with_elements(-np.inf),
    "zeros": np.zeros(RANDOM.shape, np.float32),
    "tiny": (RANDOM * 1e-30).astype(np.float32),
    "subnormal": (RANDOM * 1e-41).astype(np.float32),
    "huge": (RANDOM * 5e37).astype(np.float32),
    "float16": (RANDOM * 1e4).astype(np.float16),
    "bfloat16": (RANDOM * 1e-30).astype(jnp.bfloat16),
    "complex": (RANDOM + 1j * RANDOM[::-1]).astype(np.complex64),
    "int": (RANDOM * 1e8).astype(np.int32),
    "bool": RANDOM > 0,
    "small": RANDOM[:, :4].astype(np.float32),
    "empty": np.zeros((0, 4), np.float32),
}


@pytest.mark.parametrize("name", [name if name in ("ordinary", "nan", "subnormal") else slow(name) for name in ARRAYS])
@pytest.mark.parametrize("where", ["in place", "explicit"])
def test_statistics_are_numpys(where, name):
    array = ARRAYS[name]
    placed = jnp.asarray(array) if where == "in place" else Layout(where).put(array, None, "rows")
    stats = Meter().measure(placed).summarise(with_histogram=True)
    wide = np.abs(array.astype(complex)) if array.dtype.kind == "c" else array.astype(float)
    assert stats.norm == pytest.approx(np.linalg.norm(wide), rel=1e-5, abs=0, nan_ok=True)
    details, finite = stats.details, wide[np.isfinite(wide)]
    counts = [mask.sum() for mask in (np.isnan(wide), np.isinf(wide), wide == 0, wide < 0)]
    assert [details.nans, details.infs, details.zeros, details.negatives] == counts
    for first, mask in ((details.first_zero, wide == 0), (details.first_negative, wide < 0)):
        assert first == next(map(tuple, np.argwhere(mask)), None)
    if finite.size:
        expected = [finite.min(), finite.max(), finite.mean()]
        found = [details.minimum, details.maximum, details.mean]
        assert found == pytest.approx(expected, rel=1e-4, abs=2e-38)  # XLA takes a subnormal number for zero
        assert sum(details.histogram) == finite.size


def test_a_key_has_no_statistics(layout):
    assert Meter().measure(layout.put(jax.random.split(jax.random.key(0), 4), "rows")) is None


@pytest.mark.usefixtures("_either_budget")
def test_no_weight_or_gradient_comes_to_the_host_and_waits_are_batched(layout, monkeypatch):
    sizes, waits = [], []
    own = reductions.REDUCTIONS
    # NumPy would read a host device's memory in place, which no transfer guard sees.
    to_numpy, of = np.asarray, Stats.of

    def as_array(array, *args, **kwargs):
        sizes.append(array.size if isinstance(array, internals.ConcreteArray) else 0)
        return to_numpy(array, *args, **kwargs)

    def fetch(arrays):
        waits.append(len(arrays))
        sizes.extend(array.size for array in arrays)
        return own.fetch(arrays)

    weights, x = layout.problem()
    monkeypatch.setattr(reductions, "REDUCTIONS", Reductions(own.squares, own.scaled_squares, fetch, own.outline))
    monkeypatch.setattr(np, "asarray", as_array)
    monkeypatch.setattr(Stats, "of", lambda array: sizes.append(array.size) or of(array))
    with layout.set():
        report = gradviz.check(step, weights, x)
    assert report.ok and max(sizes) < WIDTH * WIDTH / 2
    assert len(waits) <= 6 < sum(waits) / 5
    moved = [
        np.linalg.norm(np.subtract(new, old)) / np.linalg.norm(old)
        for old, new in zip(weights, step(weights, x), strict=True)
    ]
    assert [each.change for each in report.parameters.values()] == pytest.approx(moved, rel=1e-3)


@pytest.mark.slow
@pytest.mark.usefixtures("_either_budget")
def test_check_verify_and_a_projected_output(layout):
    weights, x = layout.problem()
    with layout.set():
        for target in (step, loss, model, jax.jacrev(loss), lambda *both: jax.vjp(model, *both)[1](both[1])):
            report = gradviz.check(target, weights, x, verify=True)
            assert not alarms(report) and not report.unchecked, str(report)
        assert norms(gradviz.check(step, weights, x)) == plain_norms(loss, weights, x)


@pytest.mark.usefixtures("_either_budget")
@pytest.mark.parametrize("is_set_inside", [False, True])
def test_a_toggle_after_the_mesh_has_been_left(layout, is_set_inside):
    weights, x = layout.problem()

    def cut(weights, x):
        with layout.set() if is_set_inside else nullcontext():
            return loss(weights, x + jnp.zeros(x.shape), jax.lax.stop_gradient)

    with nullcontext() if is_set_inside else layout.set():
        report = gradviz.check(cut, weights, x)
    (finding,) = alarms(report)
    assert finding.kind == "stop_gradient"
    released = report.rerun(release=[finding.node])
    with layout.set():
        assert norms(released) == plain_norms(loss, weights, x)


def test_verify_catches_a_wrong_rule(layout):
    doubled = jax.custom_vjp(jnp.sin)
    doubled.defvjp(lambda h: (jnp.sin(h), h), lambda h, upstream: (2 * upstream * jnp.cos(h),))
    with layout.set():
        report = gradviz.check(lambda weights, x: loss(weights, x, doubled), *layout.problem(), verify=True)
    assert [finding.kind for finding in alarms(report)] == ["wrong_gradient"]


@pytest.mark.slow
def test_watch_trains_as_the_plain_step_and_stops_at_a_nan(layout):
    weights, x = layout.problem()
    with layout.set():
        watched = gradviz.watch(step)
        np.testing.assert_allclose(watched(weights, x), step(weights, x), rtol=1e-5, atol=1e-7)
        with pytest.raises(gradviz.BadStep) as stopped:
            watched(weights, x * np.nan)
    assert alarms(stopped.value.report)[0].kind.startswith("nonfinite")


@pytest.mark.parametrize("target", [step, loss, lambda weights, x: jnp.tanh(x @ weights[0]) @ x])
def test_a_finished_report_holds_no_large_array(layout, target, monkeypatch):
    def large():
        gc.collect()
        return {id(array): array for array in jax.live_arrays() if array.nbytes > keeper.SMALL}

    monkeypatch.setattr(keeper, "DEVICE_BUDGET", 0)
    weights, x = layout.problem()
    before = large()
    with layout.set():
        report = gradviz.check(target, weights, x)
    assert large().keys() == before.keys(), str(report)
    if report.ok:
        toggled = report.rerun(stop=[next(node.id for node in report.nodes.values() if node.op == "tanh")])
        assert toggled.parameters["0"].state == "none" and large().keys() == before.keys()
