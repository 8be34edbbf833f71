"""Exceptions: of an op, of a derivative, of the code between ops; and the death of the process."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from gradviz.diagnose.advice import exceptions as advice
from gradviz.diagnose.case import Case, site
from gradviz.diagnose.flow import Barrier, Flow
from gradviz.diagnose.results import Finding, Kind, Severity
from gradviz.diagnose.rules.matrices import claim_matrix_behind
from gradviz.diagnose.verdict import raised_in_own_pass
from gradviz.trace.model import BackwardPass, Comparison, Failure, FailureKind, Node, Trace
from gradviz.trace.roles import Role

_KINDS = {
    FailureKind.FORWARD: Kind.FORWARD_ERROR,
    FailureKind.NO_KERNEL: Kind.FORWARD_ERROR,
    FailureKind.CODE: Kind.FORWARD_ERROR,
    FailureKind.BACKWARD: Kind.BACKWARD_ERROR,
    FailureKind.OVERWRITTEN: Kind.BACKWARD_ERROR,
    FailureKind.FREED: Kind.BACKWARD_ERROR,
    FailureKind.NO_RULE: Kind.NO_GRADIENT_DEFINED,
    FailureKind.NO_FORWARD_RULE: Kind.NO_GRADIENT_DEFINED,
    FailureKind.OUT_OF_MEMORY: Kind.OUT_OF_MEMORY,
    FailureKind.CRASH: Kind.CRASH,
}
# For these the backend knows no cause, so a singular matrix may be it.
_CAUSE_UNKNOWN = frozenset({FailureKind.FORWARD, FailureKind.BACKWARD, FailureKind.CODE})


def findings(case: Case) -> Iterator[Finding]:
    """Report each exception that no earlier finding explains, once for each place in the code."""
    trace = case.trace
    groups: dict[object, list[tuple[Failure, int | None]]] = {}
    wrong_shapes: dict[object, tuple[int, Node, int]] = {}
    for number, backward in enumerate(trace.passes):
        wrong_shape = _first_wrong_shape(trace, backward)
        if wrong_shape is not None:
            wrong_shapes.setdefault(site(wrong_shape[0]), (number, *wrong_shape))
        for failure in backward.failures:
            follows_wrong_shape = wrong_shape is not None and failure.kind is FailureKind.BACKWARD
            if follows_wrong_shape or failure.exception in case.explained:
                continue
            cause = failure.node if failure.behind is None else failure.behind
            place = None if cause is None else site(trace.nodes[cause])
            groups.setdefault(place, []).append((failure, number))
    for number, node, slot in wrong_shapes.values():
        yield _wrong_shape(case, number, node, slot)
    for members in groups.values():
        yield _finding(case, [failure for failure, _ in members], members[0][1])
    if trace.failure is not None and trace.failure.exception not in case.explained:
        yield _finding(case, [trace.failure])


def claim_consequence(case: Case, flow: Flow, barrier: Barrier | None = None) -> str | None:
    """Return the exception that a missing gradient caused, if one did, and mark it as explained."""
    failure = case.trace.failure
    if failure is None or failure.exception in case.explained:
        return None
    follows = failure.about_missing_gradients
    if failure.kind is FailureKind.BACKWARD and failure.node is not None and barrier is not None:
        # A wrapper's stand-in for the missing gradient made a derivative above the cut raise.
        outputs = case.trace.nodes[failure.node].outputs
        follows = any(other.node is barrier.node for tensor in outputs for other in flow.barriers(tensor))
    if not follows:
        return None
    case.explained.add(failure.exception)
    return failure.exception


def left_unexplained(case: Case, found: Sequence[Finding]) -> Finding | None:
    """Report an exception after all if the policy made a note of the cut that caused it, since it still happens."""
    failure = case.trace.failure
    if failure is None or not failure.about_missing_gradients or raised_in_own_pass(case.trace):
        return None
    if any(finding.severity is not Severity.INFO or finding.kind is Kind.FORWARD_ERROR for finding in found):
        return None
    return _finding(case, [failure])


def _first_wrong_shape(trace: Trace, backward: BackwardPass) -> tuple[Node, int] | None:
    """The custom rule nearest to the loss, and its slot, that returned a gradient of another shape than its input."""
    for (index, slot), gradient in backward.left.items():
        node = trace.nodes[index]
        if node.role is Role.CUSTOM and gradient is not None:
            given = trace.tensors[node.inputs[slot]]
            if given.value is not None and gradient.shape != given.shape:
                return node, slot
    return None


def _wrong_shape(case: Case, number: int, node: Node, slot: int) -> Finding:
    """Report a gradient of the wrong shape at the rule that made it, and not at the later op that raises."""
    backward = case.trace.passes[number]
    gradient = backward.left[node.index, slot]
    assert gradient is not None
    kind = Kind.WRONG_GRADIENT
    failure = next((each for each in backward.failures if each.kind is FailureKind.BACKWARD), None)
    if failure is not None:
        kind = Kind.BACKWARD_ERROR
        case.explained.add(failure.exception)
    names = case.flow(number).parameters_behind([node.inputs[slot]]) & case.parameters.keys()
    wording = advice.wrong_shape(case.trace, node, slot, gradient, failure)
    return case.finding(kind, Severity.ERROR, [node], names, wording, number=number)


def _finding(case: Case, failures: Sequence[Failure], number: int | None = None) -> Finding:
    """Report failures that have one cause. `number` is the pass of the first, if it had one."""
    trace, first = case.trace, failures[0]
    case.explained.update(failure.exception for failure in failures)
    if first.behind is not None:
        case.covered.add(first.behind)
    nodes = [trace.nodes[failure.node] for failure in failures if failure.node is not None]
    kind = _KINDS[first.kind]
    names: set[str] = set()
    matrix = source = None
    if nodes:
        names = case.trainable_behind(nodes[0])
        if first.kind in _CAUSE_UNKNOWN:
            matrix = claim_matrix_behind(case, nodes[0])
    else:
        if first.kind not in (FailureKind.CRASH, FailureKind.BACKWARD):
            kind = Kind.FORWARD_ERROR  # without an op, all that is known is the line that raised
        source = first.stack.source
        if source is None and number is not None:
            source = trace.passes[number].stack.source
    severity = Severity.INFO if _runs_when_compiled(trace, first) else Severity.ERROR
    wording = advice.failure_at(trace, first, nodes, matrix)
    return case.finding(kind, severity, nodes, names, wording, source=source, number=number)


def _runs_when_compiled(trace: Trace, failure: Failure) -> bool:
    """Whether the op raises only op by op, while the user runs it compiled."""
    compiled = (found for found in trace.disagreements if found.comparison is Comparison.COMPILED)
    return any(found.harmless and not found.nonfinite and failure.node in found.nodes for found in compiled)
