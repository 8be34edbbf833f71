"""A gradient that passes through integers, and so keeps only its whole part. Paddle's casts do that."""

from __future__ import annotations

from collections.abc import Iterator

from gradviz.diagnose.advice import truncation as advice
from gradviz.diagnose.case import Case, site
from gradviz.diagnose.results import Finding, Kind, Severity
from gradviz.trace.roles import Role


def findings(case: Case) -> Iterator[Finding]:
    """Report each cast to integers that let something through. One that let nothing through is a cut like any other."""
    trace = case.trace
    casts = [node for node in trace.nodes if node.role is Role.CAST and node.inputs and node.outputs]
    casts = [node for node in casts if not trace.tensors[node.outputs[0]].differentiable]
    reported = case.covered_sites()
    for node in casts:
        if (
            site(node) in reported
            or node.id in trace.toggles.through
            or not trace.tensors[node.inputs[0]].differentiable
        ):
            continue
        lefts = (backward.left.get((node.index, 0)) for backward in trace.passes)
        number = next((n for n, left in enumerate(lefts) if left is not None and not left.is_zero), None)
        if number is not None:
            reported.add(site(node))
            names, wording = case.trainable_behind(node), advice.truncated(trace, node)
            yield case.finding(Kind.NON_DIFFERENTIABLE, Severity.WARNING, [node], names, wording, number=number)
