"""Where a finding lies, beyond the user's line: in which of a trainer's functions, and in which rows of the batch."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from dataclasses import replace

from gradviz.diagnose.advice import places as advice
from gradviz.diagnose.queries import COPIES
from gradviz.diagnose.results import NONFINITE_KINDS, RAISING_KINDS, Finding, Kind
from gradviz.trace.model import Node, Trace
from gradviz.trace.roles import LEAVES, Role
from gradviz.trace.source import Source, Stack
from gradviz.trace.stats import Stats

# These lie in how the model is built. Any other may come from the data or the settings that the trainer was given.
_OF_THE_MODEL = frozenset(
    {Kind.STOP_GRADIENT, Kind.NON_DIFFERENTIABLE, Kind.NOT_RECORDED, Kind.UNUSED, Kind.NO_GRADIENT_DEFINED}
)
_MOST_OPS_FROM_BATCH = 10_000


def located(trace: Trace, findings: Sequence[Finding]) -> list[Finding]:
    """Add to each finding what is known of its place."""
    wanted = {finding.node for finding in findings}
    nodes = {node.id: node for node in trace.nodes if node.id in wanted} if findings else {}
    return [
        _at_node(trace, finding, nodes[finding.node]) if finding.node else _without_node(trace, finding)
        for finding in findings
    ]


def _at_node(trace: Trace, finding: Finding, node: Node) -> Finding:
    if finding.kind in NONFINITE_KINDS and (bad := _bad_part_of_batch(trace, finding, node)):
        finding = replace(finding, message=advice.with_rows(finding.message, *bad))
    # Of a leaf, the first op that computes with it says more than the one that fetched it.
    users = (trace.nodes[index] for index in finding._path if node.role in LEAVES)
    stack = next((each.stack for each in users if each.role not in LEAVES | COPIES), node.stack)
    is_at_update = any(finding.source is each.stack.source is not node.stack.source for each in trace.updates)
    is_in_library = stack.is_under_trainer or any(
        stack.caller is each.stack.caller for each in trace.passes if each.by_user
    )
    if is_in_library and not is_at_update:
        finding = replace(finding, _library=_library_line(trace, stack))
    stack = node.stack
    is_in_model = node.scope is not None or any(frame._function == "__call__" for frame in stack.library_frames)
    is_unplaced = stack.is_under_trainer and finding.source is stack.caller and stack.source is stack.caller
    if is_unplaced and is_in_model and node.role not in (Role.INPUT, Role.CONSTANT):
        return replace(_not_blaming_the_call(finding), message=advice.with_layer(finding.message, node.scope))
    return finding


def _without_node(trace: Trace, finding: Finding) -> Finding:
    failure = trace.failure
    if finding.kind in RAISING_KINDS and failure is not None and failure.stack.is_under_trainer:
        return replace(finding, _library=_library_line(trace, failure.stack))
    trainers = {backward.stack.source for backward in trace.passes if backward.stack.is_under_trainer}
    if finding.kind is Kind.UNUSED and finding.source in trainers:
        return _not_blaming_the_call(finding)
    return finding


def _not_blaming_the_call(finding: Finding) -> Finding:
    """Drop the trainer's call where it is no cause. Where it may be, keep the line and underline nothing."""
    if finding.kind in _OF_THE_MODEL or finding.source is None:
        return replace(finding, source=None)
    return replace(finding, source=replace(finding.source, _span=(0, 0)))


def _library_line(trace: Trace, stack: Stack) -> Source | None:
    """Find the innermost line that says what the library computes, above the code that only runs the op."""
    frames = (frame for frame in reversed(stack.library_frames) if os.sep in frame.file)  # in a package
    plumbing = trace.conventions.plumbing
    return next((frame for frame in frames if not frame.file.replace(os.sep, "/").startswith(plumbing)), None)


def _bad_part_of_batch(trace: Trace, finding: Finding, node: Node) -> tuple[Stats, list[str]] | None:
    """Find the bad value or gradient, if its rows are a batch's and only some of them are bad. Name that batch."""
    if finding.kind is Kind.NONFINITE_FORWARD:
        candidates = [(tensor, trace.tensors[tensor].value) for tensor in node.outputs]
    else:
        left = trace.passes[finding._pass].left if finding._pass is not None else {}
        candidates = [(tensor, left.get((node.index, slot))) for slot, tensor in enumerate(node.inputs)]
    for tensor, stats in candidates:
        details = stats.details if stats is not None and not stats.is_finite else None
        is_partly_bad = stats and details and details.bad_rows and details.bad_row_count < stats.shape[0]
        if stats and is_partly_bad and (batches := _batches_behind(trace, tensor)):
            return stats, sorted({each.label for each in batches if _is_expression(each.label)})
    return None


def _batches_behind(trace: Trace, tensor: int) -> list[Node]:
    """List the data from which the length of the first axis has come all the way. Some data must have more axes."""
    rows = trace.tensors[tensor].shape[:1]
    data = {each for node in trace.nodes if _is_data(node) or _cuts_a_batch(trace, node) for each in node.outputs}
    if not any(trace.tensors[each].shape[:1] == rows and len(trace.tensors[each].shape) > 1 for each in data):
        return []
    todo, seen, batches = [tensor], {tensor}, []
    while todo and len(seen) < _MOST_OPS_FROM_BATCH:
        node = trace.producer(current := todo.pop())
        if current in data:
            batches.append(node)
            continue
        inputs = () if node.role in LEAVES else node.inputs[:1] if node.role is Role.LINEAR else node.inputs
        fresh = [each for each in inputs if each not in seen and trace.tensors[each].shape[:1] == rows]
        seen.update(fresh)
        todo += fresh
    return batches


def _cuts_a_batch(trace: Trace, node: Node) -> bool:
    """Say whether it takes some rows of a data set, or one of a stack of batches."""
    if node.role is not Role.MOVE or not node.inputs or not node.outputs:
        return False
    whole, part = (trace.tensors[each[0]].shape for each in (node.inputs, node.outputs))
    return part != whole and whole[1:] in (part[1:], part) and _is_data(trace.producer(node.inputs[0]))


def _is_expression(label: str) -> bool:
    """Say whether a label is a name of the user's, such as `batch['x']`, and no description."""
    return bool(re.fullmatch(r"[A-Za-z_]\w*(\.\w+|\[[^]]+\])*", label))


def _is_data(node: Node) -> bool:
    return node.role is Role.INPUT or (node.role is Role.CONSTANT and bool(node.label))
