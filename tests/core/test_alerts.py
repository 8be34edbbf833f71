"""The warnings on patterns that are quicker to write down than to train, and what a `BadStep` says."""

import pickle
import traceback
import warnings

import pytest

import gradviz
from gradviz.diagnose import diagnose
from gradviz.diagnose.policy import Policy
from gradviz.record.readings import Reading, StepCall
from gradviz.trace.model import History, Incident, Trace
from gradviz.watching.alerts import Alerts
from gradviz.watching.samples import Samples


def warnings_of(steps, every=50, loss=lambda step: 1.0, changes=lambda step: {}):
    samples = Samples()
    alerts = Alerts(samples)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for step in steps:
            reading = Reading(step % every == 0, loss=loss(step), norms={"a": 1.0, "b": 1.0}, changes=changes(step))
            reading.note_pass()
            if reading.is_sampled:
                samples.add(step, reading)
            alerts.note(step, reading, StepCall(print))
    return [str(warning.message) for warning in caught]


@pytest.mark.parametrize("every", [1, 50])
@pytest.mark.parametrize("batches", [7, 150])
def test_an_optimizer_that_accumulates_unseen_has_not_stopped(batches, every):
    assert not warnings_of(range(3000), every, changes=lambda step: {"a": 0.01 * (step % batches == 0)})


def test_networks_that_take_long_turns_have_not_stopped():
    assert not warnings_of(range(3000), changes=lambda step: {"a": step // 400 % 2, "b": 1 - step // 400 % 2})


@pytest.mark.parametrize("is_other_loop", [True, False])
def test_a_layer_that_gets_zeros_has_died_unless_another_loop_has_begun(is_other_loop, recwarn):
    samples = Samples()
    alerts = Alerts(samples)
    for step in range(20):
        reading = Reading(True, has_pass=True, loss=1.0, norms={"body": 1.0, "head": float(step < 10)})
        samples.add(step, reading)
        alerts.note(step, reading, StepCall(warnings_of if is_other_loop and step >= 10 else print))
    assert ["`head` had died" in str(each.message) for each in recwarn] == ([] if is_other_loop else [True])


def test_a_loss_that_leaps_again_is_warned_of_once():
    (warning,) = warnings_of(range(3000), loss=lambda step: 100.0 ** ((step + 493) // 1000))
    assert warning.startswith("At step 507, the loss leapt from about 1, and at step 589 it is still about 100.")


def test_a_second_run_does_not_leap_from_the_end_of_the_first():
    assert not warnings_of([*range(300), *range(300)], loss=lambda step: 2.0 if step < 150 else 0.01)


def bad_step(lost="", steps_back=0):
    trace = Trace("Python", unchecked=["Something was not checked."])
    trace.incident = Incident(412, "the loss was NaN or Inf", History())
    return gradviz.BadStep._of(gradviz.Report(trace, diagnose(trace, Policy())), lost, steps_back)


@pytest.mark.parametrize(
    ("lost", "steps_back", "state"),
    [
        ("", 0, "The step was undone. The weights are those from before step 412."),
        ("", 12, "The last 13 steps were undone. The weights are those from before step 400."),
        ("An update stays.", 12, "An update stays."),
    ],
)
def test_a_bad_step_says_which_state_the_weights_are_in(lost, steps_back, state):
    assert str(bad_step(lost, steps_back)).splitlines()[0] == f"At step 412, the loss was NaN or Inf. {state}"


def test_only_ipython_gets_one_line_and_only_where_the_widget_was_shown():
    bad = bad_step()
    bad.variables = {"model": lambda: "cannot be pickled"}
    bad._shorten_traceback()
    bad.add_note("The report is saved.")
    (line,) = bad._render_traceback_()
    assert "\n" not in line and line.startswith("BadStep: At step 412") and line.endswith(" The report is saved.")
    copy = pickle.loads(pickle.dumps(bad))
    assert not hasattr(copy, "_render_traceback_") and not copy.variables
    assert (copy.step, copy.__notes__, str(copy.report)) == (412, bad.__notes__, str(bad.report))
    assert all("Something was not checked." in "".join(traceback.format_exception(each)) for each in (bad, copy))
