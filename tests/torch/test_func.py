"""torch.func differentiates by tensors that require no gradient, and returns zeros where a cut lets none through."""

import pytest
import torch
from cases import alarms
from torch_support import assert_norms, data, ids_of, only_alarm

import gradviz

X = data(4, 3)
WEIGHTS = {"a": data(3, 3, seed=1), "b": data(3, 3, seed=2)}
TRANSFORMS = {
    "grad": torch.func.grad,
    "jacrev": torch.func.jacrev,
    "vjp": lambda loss: lambda weights: torch.func.vjp(loss, weights)[1](torch.ones(()))[0],
}


def evaluated(function, h):
    with torch.no_grad():
        return function(h)


CUTS = {"detach": lambda function, h: function(h).detach(), "no_grad": evaluated}
LOSSES = {
    "one starves": (lambda w, cut: (cut(torch.tanh, X @ w["a"]) @ w["b"]).square().sum(), ["a"]),
    "all starve": (lambda w, cut: cut(torch.tanh, X @ w["a"] @ w["b"]).square().sum(), ["a", "b"]),
    "bypassed": (lambda w, cut: ((cut(torch.tanh, h := X @ w["a"]) * h.exp()) @ w["b"]).sum(), []),
}


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
@pytest.mark.parametrize("cut", CUTS)
@pytest.mark.parametrize(("loss", "starved"), LOSSES.values(), ids=LOSSES)
def test_a_stop_is_the_one_finding_and_can_be_released(loss, starved, cut, transform):
    def gradients(cut):
        return transform(lambda weights: loss(weights, cut))(WEIGHTS)

    assert [name for name, gradient in gradients(CUTS[cut]).items() if not gradient.any()] == starved
    report = gradviz.check(lambda: gradients(CUTS[cut]), wrt=WEIGHTS)
    assert [(each.kind, list(each.parameters)) for each in alarms(report)] == [("stop_gradient", starved)] * bool(
        starved
    )
    released = report.rerun(release=ids_of(report, cut))
    assert released.ok, str(released)
    assert_norms(released, gradients(lambda function, h: function(h)), rel=1e-5)


def test_an_integer_op_on_every_path():
    report = gradviz.check(lambda: torch.func.grad(lambda w: (X @ w).argmax(1).float().sum())(WEIGHTS["a"]))
    only_alarm(report, "non_differentiable", "argmax")


@pytest.mark.parametrize("transform", [torch.func.grad, torch.func.jacrev])
def test_the_second_derivative_of_a_linear_function_is_no_cut(transform):
    assert gradviz.check(lambda: transform(transform(lambda x: 2 * x))(X[0, 0])).ok
