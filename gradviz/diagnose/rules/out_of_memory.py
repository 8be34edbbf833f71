"""Memory that ran out: one finding for the run, which says whether the code or the check needed too much."""

from __future__ import annotations

from collections.abc import Iterator

from gradviz.diagnose.advice import out_of_memory as advice
from gradviz.diagnose.case import Case
from gradviz.diagnose.results import Finding, Kind, Severity
from gradviz.trace.model import FailureKind, Shortage, Work


def findings(case: Case) -> Iterator[Finding]:
    """Report the first op that was refused memory. It is a warning if only a comparison after the run was lost."""
    trace, shortage = case.trace, case.trace.shortage
    if shortage is None:
        return
    in_passes = [failure for backward in trace.passes for failure in backward.failures]
    failures = [each for each in (*in_passes, trace.failure) if each and each.kind is FailureKind.OUT_OF_MEMORY]
    case.explained.update(failure.exception for failure in failures)
    first = failures[0] if failures else None
    node = None if first is None or first.node is None else trace.nodes[first.node]
    place = advice.place(node, is_backward=first in in_passes)
    if shortage.work is not Work.CODE:
        wording = advice.in_own_work(trace, shortage, place)
    elif _is_outsized(shortage):
        wording = advice.of_one_request(trace, shortage, place, node)
    elif shortage.requested is not None and shortage.held >= shortage.requested:
        wording = advice.of_kept_tensors(trace, shortage, place)
    else:
        wording = advice.of_the_step(trace, shortage, place, is_between_ops=node is None and first not in in_passes)
    source = node.stack.source if node else shortage.stack.source
    severity = Severity.ERROR if failures else Severity.WARNING
    yield case.finding(Kind.OUT_OF_MEMORY, severity, [node] if node else [], (), wording, source=source)


def _is_outsized(shortage: Shortage) -> bool:
    """Whether the one request was for more than all that was in use, so that nothing else can be the cause."""
    return shortage.requested is not None and shortage.requested > (shortage.device_peak or shortage.process_peak) > 0
