"""The one line that sums a report up."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from gradviz.diagnose import words
from gradviz.diagnose.results import Finding, Kind, Parameter, Severity, State
from gradviz.trace.model import Trace

_RAISES = (Kind.CRASH, Kind.FORWARD_ERROR, Kind.BACKWARD_ERROR, Kind.NO_GRADIENT_DEFINED)
_NONFINITE = (Kind.NONFINITE_FORWARD, Kind.NONFINITE_BACKWARD)
_STATES = (
    (State.NONFINITE, "a NaN or Inf gradient"),
    (State.NONE, "no gradient"),
    (State.ZERO, "an all-zero gradient"),
)


def verdict(trace: Trace, findings: Sequence[Finding], parameters: Mapping[str, Parameter]) -> str:
    summary, incident = _summary(trace, findings, parameters), trace.incident
    if incident is None:
        return summary
    place = ", ".join(filter(None, [f"Step {incident.step:,}", incident.worker]))
    if not incident.is_repeated and not trace.toggles:
        return f"{place}: {incident.fault}, but the replay does not show it"
    return f"{place}: {summary}"


def _summary(trace: Trace, findings: Sequence[Finding], parameters: Mapping[str, Parameter]) -> str:
    alarms = [finding for finding in findings if finding.severity is not Severity.INFO]
    total = len(parameters)
    if not alarms and trace.cut_off:
        return "Cut off at max_ops, with no fault so far"
    if not alarms and not trace.passes:
        return "No fault so far, but no gradient was followed"
    if not alarms:
        flowing = sum(parameter.state is State.FLOWING for parameter in parameters.values())
        if not trace.has_values:
            return "No fault in the structure"
        return (
            f"Gradients flow to {_share(flowing, total)}"
            if flowing == total
            else f"No fault: gradients flow to {_share(flowing, total)}"
        )
    affected = {name for finding in alarms for name in finding.parameters if name in parameters}
    broken = [parameters[name].state for name in affected if parameters[name].state in dict(_STATES)]
    is_about_states = alarms[0].kind not in _RAISES and (alarms[0].kind not in _NONFINITE or State.NONFINITE in broken)
    if len(set(broken)) > 1 and is_about_states:
        share = _share(len(broken), total)
        return f"{share[0].upper()}{share[1:]} get no usable gradient"
    for state, what in _STATES if is_about_states else ():
        if count := sum(parameters[name].state is state for name in affected):
            if count == total and state is State.NONE:
                return "No parameter gets a gradient"
            share = _share(count, total)
            return f"{share[0].upper()}{share[1:]} {words.agree(count, 'gets')} {what}"
    return alarms[0]._title.replace("`", "")


def _share(count: int, total: int) -> str:
    if count != total:
        return f"{count:,} of {words.plural(total, 'parameter')}"
    return {1: "the one parameter", 2: "both parameters"}.get(total, f"all {total:,} parameters")
