"""The check of a bad step, once it has been undone."""

from __future__ import annotations

import sys
from dataclasses import replace
from functools import partial

from gradviz.backends.allocators import imported_allocators
from gradviz.checking import report_of
from gradviz.diagnose import diagnose
from gradviz.diagnose.policy import Policy
from gradviz.diagnose.results import Finding, Kind, Severity
from gradviz.errors import UsageError
from gradviz.record.readings import Reading, StepCall
from gradviz.record.request import Options, Target
from gradviz.record.run import Run
from gradviz.record.source.files import nearest_user_frame
from gradviz.report import Report
from gradviz.trace.model import Incident, Trace
from gradviz.trace.roles import Role

_CUTS = frozenset({Kind.STOP_GRADIENT, Kind.NON_DIFFERENTIABLE, Kind.LEFT_GRAPH, Kind.NOT_RECORDED, Kind.UNUSED})
_INNER_UPDATES = 1_000  # a step is checked whole, also if it holds a training loop of its own
_MAY_DIFFER = (
    "What cannot be put back may differ: random draws without a seed, a batch that the step fetches itself, or Python "
    "state."
)
_DID_NOT_FIT = "It ran out of memory: check the step on a part of this batch at a time."


def replay(call: StepCall, wrt: object, incident: Incident, reading: Reading, is_alone: bool) -> Report:
    """Check the training step that went bad, and say in the report if that does not show the fault.

    Among several workers no compiled call is run again, since one of them alone might wait there for the others.
    """
    target = call.target or Target(partial(call.function, *call.args, **call.kwargs), names=partial(dict, call.names()))
    options = Options(
        wrt, steps=1 if call.target else _INNER_UPDATES, compiled=is_alone, allocators=imported_allocators
    )
    if reading.bad_replicas:
        incident = replace(incident, worker=_replicas(reading.bad_replicas))
    try:
        report = report_of(Run(target, options, nearest_user_frame(sys._getframe())), Policy(), incident)
    except UsageError as error:
        trace = Trace("Python", unchecked=[f"The step could not be replayed. {error}"])
        trace.incident = replace(incident, is_repeated=False)
        return Report(trace, diagnose(trace, Policy()))
    trace = report._trace
    if first_fault(report) is None:
        trace.incident = replace(incident, is_repeated=False)
        why = _MAY_DIFFER if trace.shortage is None else _DID_NOT_FIT
        trace.unchecked.append(
            f"The replay does not show the fault, though at step {incident.step} {incident.fault}. {why}"
        )
        report._diagnosis = diagnose(trace, Policy())
    return report


def first_fault(report: Report) -> Finding | None:
    """Find the finding that accounts for a bad step.

    Lack of memory does not. Nor does a missing gradient, unless the code raised for another reason than that.
    """
    has_raised = report.exception is not None and report._trace.shortage is None
    harmless = {Kind.OUT_OF_MEMORY, *(() if has_raised else _CUTS)}
    errors = (finding for finding in report.findings if finding.severity is Severity.ERROR)
    return next((finding for finding in errors if finding.kind not in harmless), None)


def begins_at(report: Report, role: Role) -> bool:
    """Say whether the fault begins at a node with this role."""
    finding = first_fault(report)
    return finding is not None and any(node.id == finding.node and node.role is role for node in report._trace.nodes)


def note_on_bad_weights(report: Report) -> str:
    """Give a sentence if a weight was NaN or Inf before the step, so that undoing it did not help."""
    if not begins_at(report, Role.PARAMETER):
        return ""
    return "The step was undone, but a weight was NaN or Inf before it: look at the update of the step before."


def _replicas(numbers: tuple[int, ...]) -> str:
    return f"replica{'s' * (len(numbers) > 1)} {', '.join(map(str, numbers))}"
