"""Whether a report gets a tick, and the one line that sums it up. Every form of a report follows these two."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from gradviz.diagnose.advice import words
from gradviz.diagnose.results import (
    NONFINITE_KINDS,
    RAISING_KINDS,
    Diagnosis,
    Finding,
    Kind,
    Parameter,
    Severity,
    State,
)
from gradviz.trace.model import Comparison, Disagreement, Trace

WHAT_IF = "What if: "

_FAULTY_STATES = {
    State.NONFINITE: "a NaN or Inf gradient",
    State.NONE: "no gradient",
    State.ZERO: "an all-zero gradient",
}


def is_ok(trace: Trace, findings: Sequence[Finding], parameters: Mapping[str, Parameter]) -> bool:
    """Whether the report gets a tick."""
    return not _alarms(findings) and _objection(trace, parameters) is None


def verdict(trace: Trace, findings: Sequence[Finding], parameters: Mapping[str, Parameter]) -> str:
    """Sum up the report in one line."""
    if alarms := _alarms(findings):
        summary = _faults(alarms, parameters)
    else:
        summary = _objection(trace, parameters) or _all_clear(trace, parameters)
    if incident := trace.incident:
        if not incident.is_repeated:
            summary = f"{incident.fault}, but the replay does not show it"
        place = ", ".join(filter(None, [f"Step {incident.step:,}", incident.worker]))
        summary = f"{place}: {summary}"
    return WHAT_IF + summary if trace.is_what_if else summary


def reviewed(trace: Trace, stored: Diagnosis) -> Diagnosis:
    """A file's diagnosis, with a new verdict if it claims more than its trace bears out."""
    if stored.ok and not is_ok(trace, stored.findings, stored.parameters):
        return replace(stored, verdict=verdict(trace, stored.findings, stored.parameters), ok=False)
    if trace.is_what_if and not stored.verdict.startswith(WHAT_IF):
        return replace(stored, verdict=WHAT_IF + stored.verdict)
    return stored


def raised_in_own_pass(trace: Trace) -> bool:
    """Whether the trace's exception is about a missing gradient that only gradviz's own pass asked for."""
    if trace.failure is None or not trace.failure.about_missing_gradients:
        return False
    return bool(trace.passes) and not any(backward.by_user for backward in trace.passes)


def _alarms(findings: Sequence[Finding]) -> list[Finding]:
    return [finding for finding in findings if finding.severity is not Severity.INFO]


def _objection(trace: Trace, parameters: Mapping[str, Parameter]) -> str | None:
    """What rules out a tick whatever the findings say, since `allow` and `ignore` can turn any of them into a note."""
    incident = trace.incident
    # A toggle or a fix can show a bad step fixed only if the replay showed it broken.
    if incident is not None and not (trace.is_what_if and incident.is_repeated):
        return incident.fault or "another worker's step went bad"
    if raises := _raises(trace):
        return raises
    if trace.has_values and any(each.loss is not None and not math.isfinite(each.loss) for each in trace.passes):
        return "The loss is NaN or Inf"
    if any(math.isnan(change) for change in trace.changes.values()):
        return "The weights end as NaN"
    if any(found.nonfinite and not found.harmless for found in _compiled_runs(trace)):
        return "The compiled code gives NaN or Inf"
    if trace.shortage is not None:
        return "Memory ran out before the check was complete"
    if trace.cut_off:
        return "Cut off at max_ops, with no fault so far"
    if not trace.passes or not parameters:
        return "No fault so far, but no gradient was followed"
    return None


def _raises(trace: Trace) -> str | None:
    """The first exception, in words. One that the code never meets without gradviz does not count."""
    failures = [failure for backward in trace.passes for failure in backward.failures]
    if trace.failure is not None and not raised_in_own_pass(trace):
        failures.insert(0, trace.failure)
    if failures:
        first = failures[0]
        runs_compiled = any(found.harmless and first.node in found.nodes for found in _compiled_runs(trace))
        return f"The code raises {words.exception_name(first.exception)}{' op by op' if runs_compiled else ''}"
    for found in trace.disagreements:
        if found.exception:
            return f"The compiled code raises {words.exception_name(found.exception)}"
    return None


def _compiled_runs(trace: Trace) -> list[Disagreement]:
    return [found for found in trace.disagreements if found.comparison is Comparison.COMPILED]


def _all_clear(trace: Trace, parameters: Mapping[str, Parameter]) -> str:
    if not trace.has_values:
        return "No fault in the structure"
    flowing = sum(parameter.state is State.FLOWING for parameter in parameters.values())
    opening = "Gradients" if flowing == len(parameters) else "No fault: gradients"
    return f"{opening} flow to {_share(flowing, len(parameters))}{_movement(trace, parameters)}"


def _movement(trace: Trace, parameters: Mapping[str, Parameter]) -> str:
    """What the updates were seen to do to the parameters with a gradient. Empty if that was not measured."""
    flowing = [parameter for parameter in parameters.values() if parameter.state is State.FLOWING]
    if all(parameter.change is None for parameter in flowing):
        is_training = any(backward.by_user for backward in trace.passes)
        return "; no update was seen" if is_training and not trace.updates else ""
    moved = sum(bool(parameter.change) for parameter in flowing)
    if not moved:
        return "; no update has moved a weight yet"
    if moved < len(flowing):
        return f", and training moves {moved:,} of them"
    return f", and training moves {'it' if moved == 1 else 'them'}"


def _faults(alarms: Sequence[Finding], parameters: Mapping[str, Parameter]) -> str:
    """Count the parameters without a usable gradient, or else give the title of the first finding."""
    first, total = alarms[0], len(parameters)
    affected = {name for finding in alarms for name in finding.parameters if name in parameters}
    states = [parameters[name].state for name in affected if parameters[name].state in _FAULTY_STATES]
    spares_gradients = first.kind in NONFINITE_KINDS and State.NONFINITE not in states
    if not states or first.kind in RAISING_KINDS | {Kind.STEP_SIZE} or spares_gradients:
        return first._title.replace("`", "")
    share = words.capitalised(_share(len(states), total))
    if len(set(states)) > 1:
        return f"{share} get no usable gradient"
    if len(states) == total and states[0] is State.NONE:
        return "No parameter gets a gradient"
    return f"{share} {words.agree(len(states), 'gets')} {_FAULTY_STATES[states[0]]}"


def _share(count: int, total: int) -> str:
    if count != total:
        return f"{count:,} of {words.plural(total, 'parameter')}"
    return {1: "the one parameter", 2: "both parameters"}.get(total, f"all {total:,} parameters")
