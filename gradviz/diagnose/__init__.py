"""Pure functions from a trace to findings. None knows a framework.

case.py       what the rules share while they run
flow.py       one backward pass as a graph, and each tensor's main path to the loss
queries.py    small questions about a trace, which both rules and advice ask
operands.py   such questions about where an op's operand comes from
training.py   the training steps, each with how it moved the weights
dead_units.py whether units that pass no gradient are dead
rules/        decide each finding's kind, severity, op and parameters
advice/       words its title, message and fix
places.py     adds a trainer's line and the batch's bad rows to a finding
policy.py     `allow`, `ignore` and `frozen`
verdict.py    the tick, and the line that sums up a report
results.py    the records that come out
comparison.py what a fix has changed
why.py        `report.why`
shareable.py  the copy of a report that may be saved
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from gradviz.diagnose.advice import places as advice
from gradviz.diagnose.case import Case
from gradviz.diagnose.places import located
from gradviz.diagnose.policy import Policy
from gradviz.diagnose.results import NONFINITE_KINDS, RAISING_KINDS, Diagnosis, Finding, Kind, Severity
from gradviz.diagnose.rules import RULES, exceptions
from gradviz.diagnose.verdict import is_ok, verdict
from gradviz.trace.model import Trace

# These mean nothing in a trace of stand-in data.
_NEED_VALUES = NONFINITE_KINDS | {Kind.ZERO_GRADIENT, Kind.VANISHING, Kind.EXPLODING, Kind.ILL_CONDITIONED}


def diagnose(trace: Trace, policy: Policy) -> Diagnosis:
    """Run every rule on the trace, apply the user's policy, and give the verdict."""
    case = Case(trace, policy)
    for rule in RULES:
        case.found += list(rule(case))
    findings = [policy.apply(each) for each in case.found if trace.has_values or each.kind not in _NEED_VALUES]
    if failure := exceptions.left_unexplained(case, findings):
        findings.append(policy.apply(failure))
    findings = sorted(located(trace, findings), key=partial(_urgency, is_replay=trace.incident is not None))
    if trace.incident is not None and not trace.incident.is_repeated:
        findings = [_as_no_cause(finding) for finding in findings]
    summary, ok = verdict(trace, findings, case.parameters), is_ok(trace, findings, case.parameters)
    return Diagnosis(tuple(findings), case.parameters, case.by_pass, tuple(trace.unchecked), summary, ok)


def _as_no_cause(finding: Finding) -> Finding:
    """Make a note of what a replay has found instead of its step's fault. Lack of memory says why, and so stays."""
    if finding.severity is Severity.INFO or finding.kind is Kind.OUT_OF_MEMORY:
        return finding
    return replace(finding, severity=Severity.INFO, message=advice.of_another_run(finding.message))


def _urgency(finding: Finding, is_replay: bool) -> tuple[int, bool, bool]:
    """Sort by severity. Within one, exceptions come first, then NaN and Inf, then the rest in the rules' order.

    In the replay of a bad step, an update that does harm counts with NaN and Inf, since it is what stopped the run.
    """
    severity = list(Severity).index(finding.severity)
    spoils = finding.kind in NONFINITE_KINDS or (is_replay and finding.kind is Kind.STEP_SIZE)
    return severity, finding.kind not in RAISING_KINDS, not spoils
