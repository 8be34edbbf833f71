"""Following NaN and Inf back to where they begin, in the values and in the gradients."""

from __future__ import annotations

import re
from collections.abc import Iterator

from gradviz.diagnose.case import Case
from gradviz.diagnose.queries import is_nonfinite, update_that_wrote, worst_values
from gradviz.diagnose.results import State
from gradviz.trace.model import BackwardPass, Edge, Failure, FailureKind, Node, Trace
from gradviz.trace.roles import Role

_MOST_ORIGINS = 8  # of one tensor, which keeps the sweep linear
_OPS_IN_AN_ASSERTION = 20  # how far back from an exception its test may lie
# Whole words, or parts of a name between underscores: "isnan" and "check_finite", but not "info" or "nanny".
_MENTIONS_NONFINITE = re.compile(r"(?<![a-z])(is|non)?(nans?|infs?|infinity|infinite|finite)(?![a-z])", re.IGNORECASE)


def in_values(trace: Trace) -> dict[int, tuple[int, ...]]:
    """For each non-finite tensor, the nodes at which that began."""
    origins: dict[int, tuple[int, ...]] = {}
    for position, tensor in enumerate(trace.tensors):
        if is_nonfinite(tensor.value):
            node = trace.nodes[tensor.producer]
            inherited = dict.fromkeys(origin for t in worst_values(trace, node.inputs) for origin in origins[t])
            origins[position] = tuple(inherited)[:_MOST_ORIGINS] or (node.index,)
    return origins


def comes_from_earlier_pass(case: Case, node: Node) -> bool:
    """Whether a non-finite leaf is a gradient, or a weight updated with a bad one. That pass has the finding."""
    if node.role is Role.GRADIENT:
        return True
    return node.role in (Role.PARAMETER, Role.STATE) and node.index >= case.first_bad_gradient


def bad_from_the_start(case: Case) -> dict[int, str]:
    """The weights whose first value is NaN or Inf, by the leaf that holds that value."""
    trace = case.trace
    first = {tensors[0]: name for name, tensors in case.tensors_of.items() if tensors}
    bad = (
        (trace.producer(tensor), name) for tensor, name in first.items() if is_nonfinite(trace.tensors[tensor].value)
    )
    return {node.index: name for node, name in bad if not node.inputs and not update_that_wrote(trace, node)}


def in_gradients(case: Case, number: int) -> Iterator[tuple[Node, int | None]]:
    """Find the ops that get a finite gradient and pass on one that reaches a parameter as NaN or Inf.

    Each comes with None, or with its input if only the sum of that tensor's gradients overflows.
    """
    trace, record = case.trace, case.trace.passes[number]
    tensors = (tensor for name in _spoiled_parameters(case, number) for tensor in case.tensors_of[name])
    todo = [tensor for tensor in tensors if is_nonfinite(record.arrived.get(tensor))]
    seen: set[int] = set()
    while todo:
        tensor = todo.pop()
        edges = case.flow(number).consumers.get(tensor, [])
        spoiled = [index for index, slot in edges if is_nonfinite(record.left.get((index, slot)))]
        if edges and not spoiled:
            index, _ = max(edges, key=lambda edge: _norm_on(record, edge))
            yield trace.nodes[index], tensor
        for index in spoiled:
            if index not in seen:
                seen.add(index)
                onward = [t for t in trace.nodes[index].outputs if is_nonfinite(record.arrived.get(t))]
                todo += onward
                if not onward:
                    yield trace.nodes[index], None


def _spoiled_parameters(case: Case, number: int) -> Iterator[str]:
    """The parameters with a non-finite gradient in this pass, apart from those that only other passes train."""
    own = set(case.trace.passes[number].requested)
    for name, parameter in case.by_pass[number].items():
        is_for_others = name in case.requested and name not in own
        if parameter.state is State.NONFINITE and case.must_flow(name) and not is_for_others:
            yield name


def _norm_on(record: BackwardPass, edge: Edge) -> float:
    gradient = record.left.get(edge)
    return 0.0 if gradient is None else gradient.norm


def rejected_tensors(trace: Trace, failure: Failure) -> list[int]:
    """The non-finite tensors that made the code raise: an op's inputs, or what an assertion has just tested."""
    if failure.node is not None and failure.kind in (FailureKind.FORWARD, FailureKind.BACKWARD):
        return worst_values(trace, trace.nodes[failure.node].inputs)
    if failure.kind is not FailureKind.CODE:
        return []
    # A test of a bad value shortly before may be chance, so the exception or its line must also speak of one.
    source = failure.stack.source
    if not _MENTIONS_NONFINITE.search(f"{failure.exception} {source.code if source else ''}"):
        return []
    for node in reversed(trace.nodes[-_OPS_IN_AN_ASSERTION:]):
        if node.role in (Role.COMPARE, Role.EXIT) and (tested := worst_values(trace, node.inputs)):
            return tested
    return []
