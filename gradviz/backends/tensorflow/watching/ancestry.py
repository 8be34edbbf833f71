"""What the ops of a finished graph do, and what they are computed from."""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

import tensorflow as tf

from gradviz.backends.tensorflow import internals
from gradviz.backends.tensorflow.graphs.interpreter import all_ops, inner_graphs
from gradviz.backends.tensorflow.vocabulary import kind_of

_DERIVATIVE_SCOPE = re.compile(r"(^|/)(gradient_tape|gradients(_\d+)?)/")


def is_named_as_derivative(op: Any) -> bool:
    """Say whether an op lies in the name scope of a backward pass, as most of a pass's ops do.

    A branch's inputs do not count, which are named after the tensors that it takes.
    """
    return op.type != "Placeholder" and bool(_DERIVATIVE_SCOPE.search(op.name))


def is_derivative(op: Any) -> bool:
    return is_named_as_derivative(op) or internals.is_of_a_pass(op)


def holds_a_pass(op: Any) -> bool:
    """Say whether a call, a branch or a loop takes a pass of its own, and is not just the derivative of another."""
    inner = (each for graph in inner_graphs(op) for each in all_ops(graph))
    return any(map(is_named_as_derivative, inner)) and not is_derivative(op)


def writes_a_variable(op: Any) -> bool:
    if op.type.startswith(("Apply", "Assign", "Scatter", "SparseApply")):  # the old kind of variable has no handle
        return True
    return kind_of(op.type).may_write and any(each.dtype == tf.resource for each in op.inputs)


def smooth_sources(op: Any) -> list[Any]:
    """List the ops from which a gradient could have reached this one: those that give it floats, lists or handles."""
    return [each.op for each in op.inputs if each.dtype.is_floating or each.dtype in (tf.resource, tf.variant)]


def ancestors(ops: Iterable[Any], with_order: bool) -> Iterator[Any]:
    """Yield the ops and all that they need, nearest first; without `with_order`, only by way of `smooth_sources`."""
    todo = deque(ops)
    seen = set(todo)
    while todo:
        yield (op := todo.popleft())
        before = [*(each.op for each in op.inputs), *op.control_inputs] if with_order else smooth_sources(op)
        todo += [each for each in dict.fromkeys(before) if each not in seen]
        seen.update(before)
