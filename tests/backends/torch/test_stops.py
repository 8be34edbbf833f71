"""A toggled stop gives the gradients of the code edited by hand."""

from itertools import combinations, count

import pytest
import torch
import torch.nn.functional as F
from support.cases import alarms
from support.on_torch import assert_norms, data, ids_of, only_alarm, plain_gradients, weights

import gradviz
from gradviz.trace.model import Toggles

STEPS = 3


def recurrent(parameters, width, stops=()):
    """Shared weights, a state that bypasses each gate, and a layer at each end. `stops` counts the calls of `sin`."""
    calls = count()

    def sin(x):
        return x.sin().detach() if next(calls) in stops else x.sin()

    hidden = state = sin(data(5, width) @ parameters["first"])
    for _ in range(STEPS):
        state = state * sin(F.linear(hidden, parameters["gate"], parameters["bias"])) + hidden @ parameters["cell"]
        hidden = sin(state) * 2
    return (sin(hidden @ parameters["last"]) - 0.3).square().mean()


def parameters_of(width, has_hook):
    names = ("first", "gate", "cell", "last")
    parameters = {name: torch.nn.Parameter(data(width, width, seed=seed) / width) for seed, name in enumerate(names)}
    parameters["bias"] = weights(width)
    if has_hook:
        parameters["gate"].register_hook(lambda gradient: gradient.clamp(-1e-3, 1e-3))
    return parameters


ENDINGS = pytest.mark.parametrize("calls_backward", [False, True], ids=["returns_the_loss", "calls_backward"])
HOOKS = pytest.mark.parametrize("has_hook", [False, True], ids=["no_hook", "a_hook"])


@ENDINGS
@HOOKS
@pytest.mark.parametrize("width", [4, 70], ids=["small", "large"])
def test_every_stop_and_pair_of_stops(width, has_hook, calls_backward):
    parameters = parameters_of(width, has_hook)

    def step():
        loss = recurrent(parameters, width)
        return loss.backward() if calls_backward else loss

    report = gradviz.check(step, wrt=parameters)
    sines = ids_of(report, "sin")
    for stops in (*combinations(range(len(sines)), 1), *combinations(range(len(sines)), 2)):
        by_hand = plain_gradients(lambda stops=stops: recurrent(parameters, width, stops), parameters)
        stopped = report.rerun(stop=[sines[stop] for stop in stops])
        assert_norms(stopped, by_hand, rel=1e-4)
        assert {finding.node for finding in alarms(stopped)} <= {sines[stop] for stop in stops}


@ENDINGS
@HOOKS
def test_releasing_one_or_both_of_every_pair_of_stops(has_hook, calls_backward):
    parameters = parameters_of(4, has_hook)
    for stops in combinations(range(2 * STEPS + 1), 2):

        def step(stops=stops):
            loss = recurrent(parameters, 4, stops)
            return loss.backward() if calls_backward else loss

        report = gradviz.check(step, wrt=parameters)
        early, late = ids_of(report, "detach")
        for released, kept in (([early], stops[1:]), ([late], stops[:1]), ([early, late], ())):
            rerun = report._with_toggles(Toggles(release=frozenset(released)))  # as "Only this time" does
            assert_norms(rerun, plain_gradients(lambda kept=kept: recurrent(parameters, 4, kept), parameters), 1e-4)
            assert {finding.node for finding in alarms(rerun)} <= {early, late} - set(released)


def evaluated(function, h):
    with torch.no_grad():
        return function(h)


CUTS = {
    "detach": lambda f, h: f(h).detach(),
    "data": lambda f, h: f(h.data),
    "no_grad": evaluated,
    "a new leaf": lambda f, h: f(h.detach().requires_grad_()),
}


@pytest.mark.parametrize("cut", CUTS.values(), ids=CUTS)
def test_a_release_goes_through_the_hooks_between_the_cut_and_the_loss(cut):
    parameters = {"a": weights(4, 4), "b": weights(4, 4, seed=2)}
    unasked = weights(4, seed=3)

    def loss(cut):
        h = cut(torch.sin, data(5, 4) @ parameters["a"]).cos() * unasked
        h = (h @ parameters["b"]).tanh().exp()
        h.register_hook(lambda gradient: 2 * gradient)
        return h.sum()

    report = gradviz.check(lambda: loss(cut), wrt=parameters)
    released = report.rerun(release=[only_alarm(report, "stop_gradient").node])
    assert released.ok, str(released)
    assert_norms(released, plain_gradients(lambda: loss(lambda f, h: f(h)), parameters))


@pytest.mark.parametrize("cut", [CUTS["detach"], evaluated], ids=["detach", "no_grad"])
@pytest.mark.parametrize("differentiate", [torch.autograd.grad, lambda loss, w: loss.backward()])
def test_releasing_a_loss_that_required_no_gradient(differentiate, cut):
    w = weights(4, 4)
    report = gradviz.check(lambda: differentiate(cut(torch.sin, data(5, 4) @ w).sum(), w))
    released = report.rerun(release=[only_alarm(report, "stop_gradient").node])
    assert released.ok, str(released)
    assert_norms(released, plain_gradients(lambda: (data(5, 4) @ w).sin().sum(), {"w": w}))


def into_a_row(h):
    rows = torch.ones(2, *h.shape)
    torch.sin(h, out=rows[1])
    return rows.sum(0)


def over_its_input(h):
    copy = h * 1
    return torch.mul(copy, h, out=copy)


WRITES = {
    "a buffer": (lambda h: torch.sin(h, out=torch.empty_like(h)), torch.sin),
    "an empty buffer": (lambda h: torch.sin(h, out=torch.empty(0)), torch.sin),
    "another dtype": (lambda h: torch.sin(h, out=torch.empty(5, 4, dtype=torch.float64)).float(), torch.sin),
    "two buffers": (lambda h: torch.sort(h, out=(torch.empty(0), torch.empty(0).long()))[0], lambda h: h.sort()[0]),
    "a row": (into_a_row, lambda h: h.sin() + 1),
    "its input": (over_its_input, torch.square),
}


@pytest.mark.parametrize("cut", [evaluated, CUTS["data"]], ids=["no_grad", "data"])
@pytest.mark.parametrize(("with_out", "without"), WRITES.values(), ids=WRITES)
def test_a_release_passes_an_op_that_wrote_to_out(with_out, without, cut):
    parameters = {"a": weights(4, 4), "b": weights(4, 4, seed=2)}

    def loss(middle):
        return (middle(data(5, 4) @ parameters["a"]) @ parameters["b"]).tanh().sum()

    report = gradviz.check(lambda: loss(lambda h: cut(with_out, h)), wrt=parameters)
    stop = only_alarm(report, "stop_gradient").node
    for _ in range(2):  # the first must leave the recorded values as they were
        assert_norms(report.rerun(release=[stop]), plain_gradients(lambda: loss(without), parameters))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")])
def test_the_modes_around_a_rerun_do_not_matter(mode):
    parameters = {"w": weights(4, 4)}

    def loss(cut):
        return cut((data(2, 5, 4) @ parameters["w"]).sin()).sum()

    report = gradviz.check(lambda: loss(torch.Tensor.detach), wrt=parameters)
    with mode():
        released = report.rerun(release=ids_of(report, "detach"))
    assert_norms(released, plain_gradients(lambda: loss(lambda h: h), parameters), rel=1e-6)


def test_a_rerun_says_that_it_leaves_out_the_backward_hooks_of_modules():
    w, halving = weights(4), torch.nn.Identity()
    halving.register_full_backward_hook(lambda module, leaving, arriving: (leaving[0] / 2,))
    for module, notes in ((halving, 1), (torch.nn.Identity(), 0)):
        report = gradviz.check(lambda module=module: module(w * 2).detach().sum() + w.sum())
        released = report.rerun(release=ids_of(report, "detach"))
        assert sum("backward hooks" in line for line in released.unchecked) == notes


def test_a_release_names_an_op_that_passes_no_gradient():
    w, v = weights(3, 3), weights(3, 3, seed=2)
    assert torch.autograd.grad((torch.linalg.slogdet(w).sign * v).sum(), w, allow_unused=True) == (None,)
    report = gradviz.check(lambda: (torch.linalg.slogdet(w).sign * v).detach().sum())
    only_alarm(report.rerun(release=ids_of(report, "detach")), "non_differentiable", "slogdet")


def test_a_stop_on_the_only_path_shows_the_gradient_that_it_ends():
    a, b = weights(4, 4), weights(4, 4, seed=2)
    report = gradviz.check(lambda: ((data(5, 4) @ a).sin() @ b).tanh().sum())
    finding = only_alarm(report.rerun(stop=ids_of(report, "sin")), "stop_gradient")
    h = (data(5, 4) @ a).sin()
    (arriving,) = torch.autograd.grad((h @ b).tanh().sum(), h)
    assert f"{arriving.norm():.3g}" in finding.message


def test_a_stop_leaves_no_trace_of_a_nan_that_only_led_to_it():
    w = weights(4)
    report = gradviz.check(lambda: (w.sin() * 0).sqrt().sum() + w.square().sum())
    only_alarm(report, "nonfinite_backward")
    stopped = report.rerun(stop=ids_of(report, "sin"))
    assert stopped.ok, str(stopped)
    backward = stopped._trace.passes[0]
    assert all(stats.is_finite for stats in (*backward.arrived.values(), *backward.left.values()))
    assert_norms(stopped, {"w": 2 * w})


def test_a_stop_between_two_uses_of_a_weight_leaves_the_later_one():
    w = weights(4, 4)
    report = gradviz.check(lambda: ((data(5, 4) @ w).sin() @ w).tanh().sum())
    by_hand = plain_gradients(lambda: ((data(5, 4) @ w).sin().detach() @ w).tanh().sum(), {"w": w})
    assert_norms(report.rerun(stop=ids_of(report, "sin")), by_hand)


IN_PLACE = {
    "on a saved result": lambda h, stop: stop(h.exp()).mul_(2),
    "on a view of one": lambda h, stop: stop(h.tanh())[:2].add_(1),
    "twice in a block": lambda h, stop: stop(h * 2).relu_().add_(1),
    "on what nothing saves": lambda h, stop: stop(h * 2).add_(h.detach()).relu_(),
    "on a copy": lambda h, stop: stop(h.exp()).clone().mul_(2),
}


@pytest.mark.parametrize("form", IN_PLACE)
def test_a_release_raises_exactly_if_an_in_place_op_makes_the_edited_code_raise(form):
    w, v = weights(3), weights(3)

    def loss(stop):
        return IN_PLACE[form](w * 1, stop).sum() * v.sum()

    report = gradviz.check(lambda: loss(lambda h: h.detach()), wrt={"w": w, "v": v})
    stop = next(node for node in report.nodes.values() if node.op == "detach")
    released = report.rerun(release=[stop.id])
    try:
        [expected] = torch.autograd.grad(loss(lambda h: h), w)
    except RuntimeError:
        assert not released.ok and "modified by an inplace operation" in " ".join(str(released).split())
    else:
        assert released.ok and released.parameters["w"].norm == pytest.approx(expected.norm().item())
