"""No tick for a bad step, for compiled code that fails, or for a run in which no gradient was followed."""

from queue import SimpleQueue

import pytest
import torch
from support.on_torch import data, only_alarm
from support.ticks import assert_no_tick

import gradviz

OPTIONS = [{}, {"allow": "mode_mismatch"}, {"ignore": "*"}]


@pytest.fixture
def w():
    yield torch.tensor([1.0, 2.0], requires_grad=True)
    torch.compiler.reset()


def compiled_with(change, function):
    """`change` stands for a compiler's fault: it gets the graph's first result."""

    def backend(graph, inputs):
        return lambda *arguments: [change(graph(*arguments)[0])]

    return torch.compile(function, backend=backend)


def bad_step_of(step):
    watched = gradviz.watch(step)
    with pytest.raises(gradviz.BadStep) as raised:
        for _ in range(5):
            watched()
    return raised.value.report


def test_a_bad_step_whose_replay_is_clean_gets_no_tick_even_after_a_toggle(w, tmp_path):
    sensor = SimpleQueue()  # what is taken from it cannot be read again
    for reading in (1.0, float("nan"), *[1.0] * 8):
        sensor.put(reading)
    report = bad_step_of(lambda: (w * sensor.get_nowait() + w.sin()).sum().backward())
    assert not report.findings
    assert_no_tick(report, tmp_path)
    sine = next(node.id for node in report.nodes.values() if node.op == "sin")
    assert_no_tick(report.rerun(stop=[sine]), tmp_path)


def test_a_toggle_that_mends_a_bad_step_is_a_what_if(w):
    report = bad_step_of(lambda: ((w - 1).sqrt() + w).sum().backward())
    assert str(report.rerun(stop=[report.findings[0].node])).startswith("✓ What if: Step 0: Gradients flow")


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("is_random", [False, True])
def test_a_loss_that_is_nan_only_when_compiled(w, is_random, options, tmp_path):
    loss = compiled_with(lambda value: value + torch.nan, lambda: (w * (torch.rand(2) if is_random else 2)).sum())
    report = gradviz.check(loss, **options)
    assert report.findings[0].kind == "mode_mismatch"
    assert_no_tick(report, tmp_path)


def test_a_compiled_nan_is_seen_beside_an_infinite_mask(w, tmp_path):
    mask, fault = torch.tensor([0.0, -torch.inf]), torch.tensor([torch.nan, 0.0])
    scores = compiled_with(lambda value: value + fault, lambda: w + mask)
    assert scores().exp().sum().isnan()
    assert_no_tick(gradviz.check(lambda: scores().exp().sum()), tmp_path)
    healthy = compiled_with(lambda value: value, lambda: mask + w)
    assert gradviz.check(lambda: healthy().exp().sum()).ok


def test_a_nan_loss_is_an_error_though_compiling_mends_its_gradient(w, tmp_path):
    loss = compiled_with(lambda value: value.detach() + w.sum(), lambda: (-w).sqrt().sum())
    assert loss().isnan()
    report = gradviz.check(loss)
    assert (report.findings[0].kind, report.findings[0].severity) == ("nonfinite_forward", "error")
    assert_no_tick(report, tmp_path)


def test_an_allowed_exception_of_the_compiled_code(w, tmp_path):
    report = gradviz.check(compiled_with(lambda value: 1 / 0, lambda: w.sum()), allow="mode_mismatch")
    assert "The compiled code raises ZeroDivisionError" in repr(report)
    assert_no_tick(report, tmp_path)


def test_compiled_code_that_cannot_run_twice_is_listed_as_unchecked(w):
    batches = iter([2.0])
    report = gradviz.check(torch.compile(lambda: (w * next(batches)).sum(), backend="eager"))
    assert any("raises when it is called again" in sentence for sentence in report.unchecked)


def test_an_exception_after_a_healthy_pass(w, tmp_path):
    def step():
        w.sum().backward()
        raise OSError("the disk is full")

    assert_no_tick(gradviz.check(step, allow="forward_error"), tmp_path)


def test_a_function_that_is_named_like_one_of_keras_is_recorded(w):
    def compute_output_spec(x):
        return (x @ w).detach()

    only_alarm(gradviz.check(lambda: compute_output_spec(data(5, 2)).sum(), wrt={"w": w}), "stop_gradient", "detach")
