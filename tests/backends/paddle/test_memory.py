"""A long run lets its tensors go, and loses no finding by that."""

import tracemalloc
from contextlib import nullcontext
from queue import SimpleQueue

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.distributed.fleet.utils import recompute
from support.cases import Case, alarms, cases_of
from support.lean import turn_lean

import gradviz
from gradviz.record.keeping import keeper

ROWS, WIDTH = 4096, 16
BATCH_BYTES = ROWS * WIDTH * 4


@pytest.fixture(autouse=True)
def _lean(monkeypatch):
    turn_lean(monkeypatch)
    monkeypatch.setattr(keeper, "WAITING", 0)


def batch(seed, rows=ROWS):
    return paddle.to_tensor(np.random.default_rng(seed).uniform(1, 2, (rows, WIDTH)).astype("float32"))


def network():
    paddle.seed(0)
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Dropout(0.1), nn.Linear(WIDTH, WIDTH), nn.Tanh())
    return model, paddle.optimizer.SGD(0.01, model.parameters())


class Peak:
    """The bytes that Paddle and NumPy hold when the checked code calls it, counted in batches."""

    def __init__(self):
        self._samples = SimpleQueue()  # a list would be put back

    def __call__(self):
        arrays = tracemalloc.take_snapshot().filter_traces([tracemalloc.DomainFilter(True, np.lib.tracemalloc_domain)])
        held = paddle.base.core.host_memory_stat_current_value("Allocated", 0)
        self._samples.put(held + sum(trace.size for trace in arrays.traces))

    def of(self, run):
        tracemalloc.start()
        try:
            self()
            report = gradviz.check(run)
        finally:
            tracemalloc.stop()
        assert report.ok, str(report)
        report.close()
        before, during = self._samples.get_nowait(), self._samples.get_nowait()
        return (during - before) / BATCH_BYTES


@pytest.mark.parametrize("before", ["no_grad", "with a graph", "accumulation", "loader"])
def test_memory_does_not_grow_with_the_run(before):
    (model, optimizer), peak = network(), Peak()

    def run(count):
        batches = map(batch, range(count))
        if before == "loader":
            rows = [np.ones((ROWS, WIDTH), "float32")] * count
            batches = paddle.io.DataLoader(rows, batch_size=1, use_buffer_reader=False)
        for x in batches:
            with paddle.no_grad() if before == "no_grad" else nullcontext():
                loss = model(x).square().mean()
            loss.backward() if before == "accumulation" else loss.item()
        peak()
        model(batch(0)).square().mean().backward()
        optimizer.step()

    assert 0 < peak.of(lambda: run(24)) < peak.of(lambda: run(8)) + 3


def blocks(model, wrap, after=lambda: None):
    h = model(batch(0))
    for _ in range(8):
        h = wrap(model, h)
    after()
    h.square().mean().backward()


def test_recomputed_blocks_are_not_kept():
    (model, _), peak = network(), Peak()
    plainly = peak.of(lambda: blocks(model, lambda block, h: block(h), peak))
    assert peak.of(lambda: blocks(model, recompute, peak)) < 0.6 * plainly


def test_recomputed_blocks_give_the_plain_gradients():
    model, _ = network()
    report = gradviz.check(lambda: blocks(model, recompute))
    blocks(model, recompute)
    plain = {name: float(weight.grad.norm()) for name, weight in model.named_parameters()}
    assert {name: each.norm for name, each in report.parameters.items()} == pytest.approx(plain, rel=1e-4)


@pytest.mark.parametrize("wrap", [lambda block, h: block(h), recompute], ids=["plain", "recompute"])
def test_a_nan_in_the_40th_micro_batch_is_located_as_if_all_were_kept(wrap, monkeypatch):
    model, optimizer = network()

    def run():
        for number in range(42):
            shift = 0.0 if number == 39 else 1.0
            wrap(lambda h, shift=shift: (h.abs() * shift + shift).sqrt(), model(batch(number, 4))).mean().backward()
        optimizer.step()

    lean = alarms(gradviz.check(run))[0]
    monkeypatch.setattr(keeper, "BUDGET", 2**30)
    assert (lean.kind, lean.source.line) == ("nonfinite_backward", run.__code__.co_firstlineno + 3)
    assert lean.message == alarms(gradviz.check(run))[0].message


def test_what_the_run_wrote_through_a_passing_tensor_is_put_back():
    model, _ = network()
    data = batch(0, 4)
    views, before = [data[:2], data[2:]], data.numpy()
    weight = model[0].weight
    model(data).sum().backward()
    gradient = weight.grad.numpy()

    def run():
        while views:
            x = views.pop()
            model(x).mean().backward()
            x.scale_(2.0)
        del x
        model(batch(1, 4)).mean().backward()

    gradviz.check(run)
    np.testing.assert_array_equal(data.numpy(), before)
    np.testing.assert_array_equal(weight.grad.numpy(), gradient)


# Paddle converts equal source only once in a process, so `to_static` would name the file of the casebook's own run.
@pytest.mark.parametrize("path", [case for case in cases_of("paddle") if "static" not in case.id])
def test_case_when_lean(path, tmp_path):
    Case(path, tmp_path).assert_passes()
