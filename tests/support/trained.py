"""What the tests of watched PyTorch trainers share."""

import copy

import pytest
import torch


def rows(count=48, bad_row=None):
    """Examples whose `scale` multiplies a loss under a root, so that a scale of 0 makes the gradient NaN."""
    inputs = torch.randn(count, 4, generator=torch.Generator().manual_seed(0))
    return [{"x": x, "scale": torch.tensor(float(index != bad_row))} for index, x in enumerate(inputs)]


def with_slow(forms, *slow):
    """The names of the forms as a test's parameters, these being marked as slow."""
    return [pytest.param(form, marks=[pytest.mark.slow] * (form in slow)) for form in forms]


def small_net():
    nn = torch.nn
    return nn.Sequential(nn.Linear(4, 8, bias=False), nn.BatchNorm1d(8), nn.Tanh(), nn.Dropout(0.2), nn.Linear(8, 2))


def state_of(model, *optimizers):
    """A copy of the weights, the buffers, and each optimizer's moments and rates."""
    states = [optimizer.state_dict() for optimizer in optimizers]
    rates = [group["lr"] for state in states for group in state["param_groups"]]
    return copy.deepcopy([dict(model.state_dict()), [state["state"] for state in states], rates])


def assert_identical(state, expected):
    torch.testing.assert_close(state, expected, rtol=0, atol=0)


def assert_blames(bad_step, op, code, kind="nonfinite_backward"):
    report = bad_step.report
    finding = report.findings[0]
    assert (finding.kind, report.nodes[finding.node].op) == (kind, op), str(report)
    assert code in finding.source.code, str(report)
    assert "The step was undone." in str(bad_step) and "does not show the fault" not in str(report)
