"""What `watch` promises in every framework. The oracle is the same training without a watcher."""

import math
import pickle
import warnings
from pathlib import Path

import numpy as np
import pytest
from contract.programs import Program
from support.cases import MARKER, alarms

import gradviz

A, B = "p['a']", "p['b']"
POISONED = 13


@pytest.fixture(scope="module", autouse=True)
def only_where_there_is_a_watch(dialect):
    if reason := getattr(dialect, "WHY_NO_WATCH", None):
        pytest.skip(reason)


def batches(dialect, count, poisoned=None):
    """Positive numbers, and one negative one in the poisoned batch."""
    arrays = np.random.default_rng(0).uniform(0.5, 2, (count, 4, 4)).astype("float32")
    if poisoned is not None:
        arrays[poisoned, 2, 1] = -1
    return [dialect.constant(array) for array in arrays]


def train(step, data):
    return [float(step(x)) for x in data]


def bad_step_of(watcher, data):
    with pytest.raises(gradviz.BadStep) as caught:
        train(watcher, data)
    return caught.value


def descent(program, rate=0.01):
    return program.dialect.descent(program.loss, program.parameters, rate)


def regression(dialect, w, features="x", **arguments):
    lines = [f"h = {features}", f"h = {w.tanh(f'h @ {A}')}", f"return {w.mean(f'(h @ {B} - 1) ** 2')}"]
    return Program(dialect, lines, **arguments)


def assert_same(ours, theirs):
    for one, other in zip(ours, theirs, strict=True):
        np.testing.assert_array_equal(one, other)


def healthy_run(dialect, wrap):
    """The loss and the state after each step of a run that leaves the poisoned batch out."""
    step, read_state = dialect.training_on_logarithms()
    step, data = wrap(step), batches(dialect, 20)
    del data[POISONED]
    losses, states = zip(*((float(step(x)), read_state()) for x in data), strict=True)
    return list(losses), states


@pytest.fixture(scope="module")
def unwatched(dialect):
    return healthy_run(dialect, lambda step: step)


@pytest.fixture(scope="module")
def watched(dialect):
    return healthy_run(dialect, lambda step: gradviz.watch(step, every=5))


def test_a_healthy_run_has_the_losses_of_an_unwatched_one(watched, unwatched):
    assert watched[0] == pytest.approx(unwatched[0], rel=1e-5)


def test_a_healthy_run_equals_an_unwatched_one_bit_for_bit(watched, unwatched):
    assert watched[0] == unwatched[0]
    assert_same(watched[1][-1], unwatched[1][-1])


def test_a_poisoned_batch_stops_the_run_is_undone_and_training_goes_on(dialect, watched):
    losses, states = watched
    step, read_state = dialect.training_on_logarithms()
    watcher, data = gradviz.watch(step, every=5), batches(dialect, 20, POISONED)

    bad = bad_step_of(watcher, data)
    assert bad.step == POISONED
    assert f"step {POISONED}" in str(bad)
    [finding] = alarms(bad.report)
    assert finding.kind == "nonfinite_forward"
    assert Path(finding.source.file).name == Path(dialect.__file__).name
    assert finding.source.code.endswith(MARKER)
    assert "[2, 1]" in finding.message
    assert_same(read_state(), states[POISONED - 1])

    assert train(watcher, data[POISONED + 1 :]) == losses[POISONED:]
    assert_same(read_state(), states[-1])


def test_a_run_that_trains_its_way_to_a_nan_stops_at_the_first(dialect, w):
    def program():
        return Program(dialect, [f"h = {w.log(A)}", f"return {w.mean('h * x')}"], "a", {"a": np.full((4, 4), 0.7)})

    data, plain = batches(dialect, 100), program()
    first_bad = next(number for number, loss in enumerate(train(descent(plain, 0.1), data)) if math.isnan(loss))
    assert first_bad > 10

    watched = program()
    bad = bad_step_of(gradviz.watch(descent(watched, 0.1)), data)
    assert bad.step == first_bad
    assert [(each.kind, watched.position(each.source)) for each in alarms(bad.report)] == [("nonfinite_forward", 0)]


def test_a_nan_gradient_under_a_finite_loss_stops_the_run_and_can_be_toggled(dialect, w):
    def program(root):
        return Program(dialect, [f"h = {root}", f"return {w.mean(f'h + ({A} @ {B} - 1) ** 2')}"])

    root, zeros = w.sqrt(f"({A} * x) ** 2"), dialect.constant(np.zeros((4, 4), "float32"))
    watched, good = program(root), batches(dialect, 3)
    bad = bad_step_of(gradviz.watch(descent(watched), wrt=watched.parameters), [*good, zeros])
    assert bad.step == 3
    assert math.isfinite(bad.report.loss)
    [finding] = alarms(bad.report)
    assert (finding.kind, watched.position(finding.source)) == ("nonfinite_backward", 0)

    edited = program(w.stop(root))
    edited.parameters, edited.x = watched.parameters, zeros
    what_if = bad.report.rerun(stop=[finding.node])
    edited.assert_matches(what_if)
    assert what_if.ok


def test_a_backward_pass_that_raises_is_a_bad_step(dialect, w):
    program = regression(dialect, w, f"custom(x @ {A})", header=dialect.CUSTOM_RULE.format("1 // 0"))
    bad = bad_step_of(gradviz.watch(descent(program)), [program.x])
    assert bad.step == 0
    assert [(each.kind, program.position(each.source)) for each in alarms(bad.report)] == [("backward_error", 0)]
    assert bad.report.exception.startswith("ZeroDivisionError")


def test_any_other_exception_passes_through(dialect, w):
    program = regression(dialect, w, "(x + 1) * {}['mine']")
    with pytest.raises(KeyError, match="mine"):
        gradviz.watch(descent(program))(program.x)


def test_a_huge_finite_gradient_is_no_bad_step(dialect, w):
    program = Program(dialect, [f"return {w.mean(f'{A} * 1e30')}"], "a")
    expected = program.plain_loss()
    assert train(gradviz.watch(descent(program, 0.0)), [program.x]) == [pytest.approx(expected, rel=1e-5)]


def test_history_holds_the_plain_norms_of_the_sampled_steps(dialect, w):
    plain, watched, data = regression(dialect, w), regression(dialect, w), batches(dialect, 8)
    step, gradients = descent(plain, 0.1), []
    for plain.x in data:
        gradients.append(plain.plain_gradients())
        step(plain.x)

    watcher = gradviz.watch(descent(watched, 0.1), wrt=watched.parameters, every=3)
    train(watcher, data)
    norms = {name: [np.linalg.norm(each[name]) for each in gradients[::3]] for name in "ab"}
    assert watcher.history == {name: ([0, 3, 6], pytest.approx(norms[name], rel=1e-4)) for name in "ab"}


def test_wrt_chooses_and_names_what_is_sampled(dialect, w):
    program = regression(dialect, w)
    expected = np.linalg.norm(program.plain_gradients()["b"])
    watcher = gradviz.watch(descent(program), wrt={"b": program.parameters["b"]})
    watcher(program.x)
    assert watcher.history == {"b": ([0], [pytest.approx(expected, rel=1e-4)])}


def test_a_parameter_without_a_gradient_is_warned_of_once(dialect, w):
    program = regression(dialect, w, "x + " + w.stop("p['c']"), names="abc")
    with warnings.catch_warnings(record=True, action="always") as caught:
        train(gradviz.watch(descent(program), wrt=program.parameters, every=2), batches(dialect, 30))
    [warning] = [each for each in caught if each.category is RuntimeWarning]
    assert [name for name in "abc" if f"`{name}`" in str(warning.message)] == ["c"]
    assert warning.filename == __file__


def test_the_bad_step_is_saved_and_pickled_with_its_history(dialect, w, tmp_path):
    program = regression(dialect, w, w.log("x"))
    watcher = gradviz.watch(descent(program), wrt=program.parameters, every=2, save=tmp_path / "bad.json")
    bad = bad_step_of(watcher, batches(dialect, 9, poisoned=5))
    assert watcher.history["a"][0] == [0, 2, 4, 5]

    received = pickle.loads(pickle.dumps(bad))
    assert received.step == 5
    for report in (gradviz.load(tmp_path / "bad.json"), received.report):
        assert not report.ok
        assert [(each.kind, program.position(each.source)) for each in alarms(report)] == [("nonfinite_forward", 0)]
        assert list(report._trace.incident.history.steps) == [0, 2, 4, 5]


def test_a_watched_step_can_be_checked(dialect, w):
    program = regression(dialect, w, w.log("x"))
    report = gradviz.check(gradviz.watch(descent(program)), *batches(dialect, 1, poisoned=0))
    assert [(each.kind, program.position(each.source)) for each in alarms(report)] == [("nonfinite_forward", 0)]


def test_a_wrt_that_holds_no_parameters_is_refused(dialect, w):
    program = regression(dialect, w)
    with pytest.raises(TypeError, match="wrt"):
        gradviz.watch(descent(program), wrt=object())(program.x)
