"""What the updates do to the weights: how far they move, and when that is too far, uphill or not at all."""

import numpy as np
import pytest
from contract.programs import WIDTH, Program
from support.cases import alarms

import gradviz

IDENTITY = np.eye(WIDTH)


@pytest.fixture(autouse=True)
def only_where_updates_run(dialect):
    if not hasattr(dialect, "descent"):
        pytest.skip(dialect.WHY_NO_WATCH)


class Training:
    """Plain descent on a program's loss, in a loop of 12 steps over the batches."""

    def __init__(self, program, rate, batches=None):
        self.program = program
        self.step = program.dialect.descent(program.loss, program.parameters, rate)
        self.batches = [program.dialect.constant(np.float32(x)) for x in batches] if batches else [program.x]

    def __call__(self, steps=12):
        losses = []
        for number in range(steps):
            losses.append(float(self.step(self.batches[number % len(self.batches)])))
        return losses

    def check(self, **options):
        return gradviz.check(self, wrt=self.program.parameters, **options)

    def weights(self):
        return {
            name: np.array(p.detach().cpu().numpy() if hasattr(p, "detach") else p)
            for name, p in self.program.parameters.items()
        }


def line_fit(dialect, w, **arguments):
    return Program(dialect, ["y = x @ p['a']", f"return {w.mean('(y - x) ** 2')}"], names="a", **arguments)


def network(dialect, w):
    return Program(
        dialect, [f"y = {w.tanh('x @ p[A]')} @ p['b']", f"return {w.mean('(y - x) ** 2')}"], header="A = 'a'"
    )


def kinds(report):
    return [finding.kind for finding in alarms(report)]


def test_the_change_is_that_of_the_plain_run(dialect, w, tmp_path):
    training = Training(network(dialect, w), 0.1)
    report = training.check(steps=3)
    before = training.weights()
    training(3)
    for name, after in training.weights().items():
        expected = np.linalg.norm(after - before[name]) / np.linalg.norm(before[name])
        assert report.parameters[name].change == pytest.approx(expected, rel=1e-3)
    assert str(report).startswith("✓ Gradients flow to both parameters, and training moves them")
    assert any("`gradviz.watch`" in sentence for sentence in report.unchecked)
    report.save(tmp_path / "report.json")
    assert gradviz.load(tmp_path / "report.json").parameters == report.parameters


def test_without_an_update_there_is_no_change(dialect, w):
    assert {parameter.change for parameter in network(dialect, w).check().parameters.values()} == {None}


def test_a_rate_of_zero(dialect, w):
    report = Training(network(dialect, w), 0.0).check()
    assert kinds(report) == ["not_optimized"] and "rate is 0" in report.findings[0].message
    assert {parameter.change for parameter in report.parameters.values()} == {0.0}


def test_a_step_that_is_rounded_away(dialect, w):
    report = Training(network(dialect, w), 1e-12).check()
    assert kinds(report) == ["not_optimized"] and "rounded away" in report.findings[0].message


def test_weights_that_rest_at_the_minimum_are_healthy(dialect, w):
    start = IDENTITY + 1e-7
    assert Training(line_fit(dialect, w, values={"a": start, "x": IDENTITY + 1}), 1e-3).check().ok


# With the identity for a batch, each step multiplies the error by 1 - rate / 8.
@pytest.mark.parametrize(("rate", "diverges"), [(15.0, False), (20.0, True), (1000.0, True)])
def test_divergence_is_found_where_the_plain_run_diverges(dialect, w, rate, diverges):
    training = Training(line_fit(dialect, w, values={"x": IDENTITY}), rate)
    report = training.check()
    losses = training()
    assert (losses[-1] > losses[0]) == diverges
    assert kinds(report) == ["step_size"] * diverges


def test_the_step_is_the_cause_of_the_nan_that_follows(dialect, w):
    report = Training(line_fit(dialect, w), 1e9).check(steps=8)
    assert not np.isfinite(report.loss)
    assert kinds(report) == ["step_size"] and "NaN" in report.findings[0].message
    assert not Training(line_fit(dialect, w), 1e9).check(steps=8, allow="step_size").ok


def test_a_harder_batch_is_no_divergence(dialect, w):
    report = Training(line_fit(dialect, w), 0.01, batches=[0.1 * IDENTITY, 10 * IDENTITY]).check()
    assert report.passes[1].loss > 1000 * report.passes[0].loss
    assert report.ok


@pytest.mark.parametrize(("objective", "severity"), [("(y - x) ** 2", "warning"), ("y * x", "info")])
def test_climbing_is_a_fault_only_for_an_error(dialect, w, framework, objective, severity):
    if framework == "torch":
        pytest.skip("its optimizers refuse a negative rate")
    program = Program(dialect, [f"y = {w.tanh('x @ p[A]')}", f"return {w.mean(objective)}"], "a", header="A = 'a'")
    report = Training(program, -0.05).check()
    assert [finding.severity for finding in report.findings if finding.kind == "step_size"] == [severity]


def test_units_that_an_update_kills_are_dead(dialect, w):
    values = {"x": 5 + np.random.default_rng(0).random((16, WIDTH)), "a": np.ones((WIDTH, WIDTH))}
    lines = [f"y = {w.relu('x @ p[A]')}", f"return {w.mean('(y - 1) ** 2')}"]
    report = Training(Program(dialect, lines, "a", values, header="A = 'a'"), 0.1).check()
    assert [each.parameters["a"].state for each in report.passes] == ["flowing", "zero"]
    assert report.parameters["a"].state == "zero" and kinds(report) == ["zero_gradient"]


def test_a_margin_that_an_update_meets_is_not_dead(dialect, w):
    values = {"x": 5 + np.random.default_rng(0).random((16, WIDTH)), "a": np.zeros((WIDTH, WIDTH))}
    lines = [f"return {w.mean(w.relu('1 - x @ p[A]'))} + 0.5"]
    report = Training(Program(dialect, lines, "a", values, header="A = 'a'"), 0.1).check()
    assert [each.parameters["a"].state for each in report.passes] == ["flowing", "zero"]
    assert report.parameters["a"].state == "flowing" and report.ok
