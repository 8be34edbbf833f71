"""Where the loss leaves a graph that has no taps: as a result, or added to a variable such as a metric's.

Nothing marks the loss in a graph. But a backward pass reads only what its loss was computed from, so the loss is a
number that depends on all of that. An accuracy or a mean prediction does not, and a NaN there stops nothing.
"""

from __future__ import annotations

from dataclasses import dataclass
from itertools import chain
from typing import Any

from gradviz.backends.tensorflow.log_types import TfTensor
from gradviz.backends.tensorflow.vocabulary import kind_of
from gradviz.backends.tensorflow.watching.ancestry import (
    ancestors,
    holds_a_pass,
    is_derivative,
    is_named_as_derivative,
    smooth_sources,
)
from gradviz.trace.roles import Role

# A pass that goes through one of these reads its last operand or its result.
_CURVED = frozenset({Role.LOG, Role.EXP, Role.SQRT, Role.RSQRT, Role.DIVIDE, Role.ARC})
# And for one of these it reads no more than shapes and factors.
_STRAIGHT = frozenset(
    {Role.MOVE, Role.CAST, Role.ADD, Role.SUBTRACT, Role.NEGATE, Role.MULTIPLY, Role.DIVIDE, Role.SUM, Role.MEAN}
)


@dataclass(frozen=True, slots=True)
class LossExit:
    """A number that a graph hands out."""

    number: TfTensor
    at: int  # among the graph's results if it is one, and else among its inputs
    is_result: bool


def loss_exits(graph: Any, weights: set[Any]) -> list[LossExit]:
    """Find the exits that together hold the losses of a graph's passes. Empty unless all of its losses are found.

    `weights` are the ops that give the handles of trainable variables.
    """
    ops = graph.get_operations()
    if any(map(holds_a_pass, ops)):  # its loss cannot be told from outside
        return []
    last = max((at for at, op in enumerate(ops) if is_named_as_derivative(op)), default=-1)
    derivatives = set(filter(is_derivative, ops[: last + 1]))
    from_weights = set(weights)
    for op in ops:
        if not from_weights.isdisjoint(smooth_sources(op)):
            from_weights.add(op)
    inputs = (each.op for op in derivatives for each in op.inputs if each.dtype.is_floating)
    read = from_weights.intersection(inputs) - derivatives
    later = from_weights.difference(ancestors(read, with_order=False))
    # No loss comes from these, though a gradient's norm or a perplexity does. A penalty on a gradient is read in turn.
    beside = {op for op in later if op in derivatives or _was_not_differentiated(op, later)}
    forward = from_weights - derivatives - beside
    places = {op: at for at, op in enumerate(ops)}
    covering: list[tuple[LossExit, set[Any]]] = []
    for each in sorted(_exits(graph), key=lambda each: (not each.is_result, places[each.number.op])):
        sources = set(ancestors([each.number.op], with_order=False))
        if each.number.op in forward and sources.isdisjoint(beside):
            covering.append((each, {op for op in read & sources if _accounts_for(sources, op, forward)}))
    found = []
    for each, covered in sorted(covering, key=lambda pair: -len(pair[1])):  # of equals, the earliest
        if not read.isdisjoint(covered) or not (read or found):
            found.append(each)
            read -= covered
    return [] if read else found


def _was_not_differentiated(op: Any, unread: set[Any]) -> bool:
    """Say whether a pass through this op, whose result is unread, would have had to read an operand that is too."""
    return kind_of(op.type).role in _CURVED and op.inputs[-1].op in unread


def _accounts_for(sources: set[Any], read: Any, forward: set[Any]) -> bool:
    """Say whether `sources` hold the op for whose sake a pass has read `read`: the square, and not only the error."""
    users = {user for each in read.outputs for user in each.consumers() if user in forward}
    floats = (user for user in users if any(each.dtype.is_floating for each in user.outputs))
    bending = {user for user in floats if kind_of(user.type).role not in _STRAIGHT}
    return not bending or not bending.isdisjoint(sources)


def _exits(graph: Any) -> list[LossExit]:
    """List the single floats that a graph returns or writes to a variable."""
    results = (
        LossExit(each.op.inputs[0] if each.op.type == "Identity" else each, at, is_result=True)
        for at, each in enumerate(graph.outputs)
    )
    written = (
        LossExit(op.inputs[1], at, is_result=False)
        for at, each in enumerate(graph.inputs)
        for op in each.consumers()
        if op.type in ("AssignVariableOp", "AssignAddVariableOp") and op.inputs[0] is each
    )
    return [each for each in chain(results, written) if each.number.shape.rank == 0 and each.number.dtype.is_floating]
