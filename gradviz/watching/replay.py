"""The check of a bad step, once it has been undone."""

from __future__ import annotations

import math
import sys
from dataclasses import replace
from functools import partial

from gradviz.backends.allocators import imported_allocators
from gradviz.checking import report_of
from gradviz.diagnose import diagnose
from gradviz.diagnose.advice.words import exception_name
from gradviz.diagnose.policy import Policy
from gradviz.diagnose.queries import update_that_wrote
from gradviz.diagnose.results import NONFINITE_KINDS, Finding, Kind, Severity
from gradviz.errors import UsageError
from gradviz.record.compiled import NOT_COMPILED
from gradviz.record.readings import Reading, StepCall
from gradviz.record.rehearsal.loops import RAISE_STEPS
from gradviz.record.request import Options, Target
from gradviz.record.run import Run
from gradviz.record.source.files import nearest_user_frame
from gradviz.record.workers import OtherWorkerError
from gradviz.report import Report
from gradviz.trace.model import FailureKind, Incident, Trace
from gradviz.trace.roles import Role

_CUTS = frozenset({Kind.STOP_GRADIENT, Kind.NON_DIFFERENTIABLE, Kind.LEFT_GRAPH, Kind.NOT_RECORDED, Kind.UNUSED})
_INNER_UPDATES = 1_000  # a step is checked whole, also if it holds a training loop of its own
_MAY_DIFFER = "Something that the step reads could not be put back, such as an environment, a file or another object."
_STATE_NOT_READ = (
    "A check does not read the optimizer's state after an update. The square of a large gradient can overflow there: "
    "clip the gradients, and keep the weights in float32."
)
_DID_NOT_FIT = "It ran out of memory: check the step on a part of this batch at a time."


def replay(call: StepCall, wrt: object, incident: Incident, reading: Reading, is_alone: bool) -> Report:
    """Check the training step that went bad, and say in the report if that does not show the fault.

    No compiled call is run again among several workers, since one of them alone might wait there for the others. Nor
    is one where draws cannot be repeated, since their difference would be taken for the compiler's.
    """
    target = call.target or Target(partial(call.function, *call.args, **call.kwargs), names=partial(dict, call.names()))
    steps = reading.compiled_updates if call.target else max(reading.compiled_updates, _INNER_UPDATES)
    compares = is_alone and not reading.other_draws
    options = Options(wrt, steps=steps, compiled=compares, allocators=imported_allocators)
    if reading.bad_replicas:
        incident = replace(incident, worker=_replicas(reading.bad_replicas))
    try:
        report = report_of(Run(call.adapt(target), options, nearest_user_frame(sys._getframe())), Policy(), incident)
    except UsageError as error:
        trace = Trace("Python", unchecked=[f"The step could not be replayed. {error}"])
        trace.incident = replace(incident, is_repeated=False)
        return Report(trace, diagnose(trace, Policy()))
    trace = report._trace
    trace.unchecked = [each for each in trace.unchecked if not each.endswith(RAISE_STEPS)]  # it ran the whole step
    if _raises_after_the_fault(report, reading):
        trace.failure = None
        _diagnose_again(report)
    notes = _differences(reading)
    if not _shows(report, reading, incident):
        trace.incident = replace(incident, is_repeated=False)
        notes = [" ".join([_not_shown(report, incident), *(notes or [_likely_reason(trace, reading)])])]
    if notes:
        not_compared = NOT_COMPILED.format(name="")  # it speaks of an option that a watcher does not have
        trace.unchecked = [*notes, *(each for each in trace.unchecked if not each.endswith(not_compared))]
        _diagnose_again(report)
    return report


def _raises_after_the_fault(report: Report, reading: Reading) -> bool:
    """Say whether the replay raised only after a pass with a NaN, where the watched step had been stopped."""
    trace = report._trace
    if (
        trace.failure is None
        or trace.failure.kind is not FailureKind.CODE
        or reading.nan_error
        or reading.backward_error
    ):
        return False
    return any(each.by_user for each in trace.passes) and _has(report, set(NONFINITE_KINDS))


def _shows(report: Report, reading: Reading, incident: Incident) -> bool:
    """Say whether the replay has the very sort of fault that the step had."""
    raised = exception_name(report.exception or "")
    if not incident.fault or raised == OtherWorkerError.__name__:  # then the workers decide between them
        return first_fault(report) is not None
    if reading.backward_error is not None:
        # Compiled code may wrap the error in one of another class.
        is_in_pass = any(each.failures for each in report._trace.passes) or _has(report, {Kind.MODE_MISMATCH})
        return first_fault(report) is not None and (is_in_pass or raised == type(reading.backward_error).__name__)
    if any(each.nonfinite and not each.harmless for each in report._trace.disagreements):
        return True
    if reading.bad_loss:
        losses = [each.loss for each in report._trace.passes]
        if losses and not raised and all(loss is not None and math.isfinite(loss) for loss in losses):
            return False
    return _has(report, {*NONFINITE_KINDS, Kind.STEP_SIZE})


def _has(report: Report, kinds: set[Kind]) -> bool:
    """Say whether it has an error or a warning of one of these kinds."""
    return any(each.kind in kinds and each.severity is not Severity.INFO for each in report.findings)


def _differences(reading: Reading) -> list[str]:
    """Say in sentences how the replay is known to differ from the step."""
    notes = []
    if reading.other_draws:
        notes.append(f"The step draws from `{reading.other_draws}`, whose numbers the replay cannot draw again.")
    if reading.steps_back:
        notes.append("The replay did not begin from the weights that the step began with, since those were not kept.")
    return notes


def _not_shown(report: Report, incident: Incident) -> str:
    """Say that the replay lacks the fault, and what it has instead."""
    sentence = f"The replay does not show the fault, though at step {incident.step} {incident.fault}."
    if report._trace.shortage is not None or first_fault(report) is None:
        return sentence
    instead = f"raises {exception_name(report.exception)}" if report.exception else "has another fault"
    return f"{sentence} It differs from the step, and {instead}."


def _likely_reason(trace: Trace, reading: Reading) -> str:
    """Say why a replay lacks the fault, where it is not known to differ from its step."""
    if trace.shortage is not None:
        return _DID_NOT_FIT
    return _STATE_NOT_READ if reading.bad_state else _MAY_DIFFER


def _diagnose_again(report: Report) -> None:
    """Take in what was added to the trace. A report that ran out of memory has no recording, and so no patches."""
    if report._why_no_fix() is None:
        report._diagnose_again()
    else:
        report._diagnosis = diagnose(report._trace, Policy())


def first_fault(report: Report) -> Finding | None:
    """Find the finding that accounts for a bad step.

    Lack of memory does not. Nor does a missing gradient, unless the code raised for another reason than that.
    """
    has_raised = report.exception is not None and report._trace.shortage is None
    harmless = {Kind.OUT_OF_MEMORY, *(() if has_raised else _CUTS)}
    errors = (
        finding
        for finding in report.findings
        if finding.severity is Severity.ERROR or (finding.severity, finding.kind) == (Severity.WARNING, Kind.STEP_SIZE)
    )
    return next((finding for finding in errors if finding.kind not in harmless), None)


def begins_at(report: Report, role: Role) -> bool:
    """Say whether the fault begins at a node with this role."""
    finding = first_fault(report)
    return finding is not None and any(node.id == finding.node and node.role is role for node in report._trace.nodes)


def note_on_bad_weights(report: Report) -> str:
    """Give a sentence if a weight was NaN or Inf before the step, so that undoing it did not help."""
    trace, finding = report._trace, first_fault(report)
    weights = (node for node in trace.nodes if finding and node.id == finding.node and node.role is Role.PARAMETER)
    if all(update_that_wrote(trace, node) for node in weights):
        return ""
    return "The step was undone, but a weight was NaN or Inf before it: look at the update of the step before."


def _replicas(numbers: tuple[int, ...]) -> str:
    return f"replica{'s' * (len(numbers) > 1)} {', '.join(map(str, numbers))}"
