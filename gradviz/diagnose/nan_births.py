"""Following NaN and Inf back to where they begin, in the values and in the gradients."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from math import isfinite

from gradviz.diagnose.case import Case
from gradviz.diagnose.results import State
from gradviz.trace.model import Node, Trace
from gradviz.trace.roles import Role
from gradviz.trace.stats import Stats

_MOST_CAUSES = 8  # that one tensor is blamed on


def is_bad(stats: Stats | None) -> bool:
    return stats is not None and not stats.is_finite


def followed(trace: Trace, tensors: Iterable[int]) -> list[int]:
    """The tensors to blame. Beside a NaN, an Inf is more likely a mask than a second cause."""
    bad = [(t, value) for t in tensors if (value := trace.tensors[t].value) is not None and not value.is_finite]
    return [t for t, value in bad if value.has_nan] or [t for t, _ in bad]


def forward_births(trace: Trace) -> dict[int, tuple[int, ...]]:
    """For each non-finite tensor, the nodes at which that began."""
    births: dict[int, tuple[int, ...]] = {}
    for position, tensor in enumerate(trace.tensors):
        if tensor.value is not None and not isfinite(tensor.value.norm):
            node = trace.nodes[tensor.producer]
            inherited = dict.fromkeys(birth for t in followed(trace, node.inputs) for birth in births[t])
            births[position] = tuple(inherited)[:_MOST_CAUSES] or (node.index,)
    return births


def is_aftermath(case: Case, node: Node) -> bool:
    """A gradient, or a weight that an update spoiled with one, is the victim of an earlier pass."""
    trace = case.trace
    if node.role is Role.GRADIENT:
        return True
    if node.role not in (Role.PARAMETER, Role.STATE):
        return False
    earlier = [states for record, states in zip(trace.passes, case.by_pass, strict=True) if record.end <= node.index]
    if any(parameter.state is State.NONFINITE for states in earlier for parameter in states.values()):
        return True
    applied = (tensor for update in trace.updates for tensor in update.tensors)
    return any(trace.tensors[t].producer < node.index and is_bad(trace.tensors[t].value) for t in applied)


def backward_births(case: Case, number: int) -> Iterator[tuple[Node, int | None]]:
    """From each spoiled parameter toward the loss, up to the ops that were handed a finite gradient."""
    trace, record = case.trace, case.trace.passes[number]
    names = [
        name for name, each in case.by_pass[number].items() if each.state is State.NONFINITE and case.must_flow(name)
    ]
    names = [name for name in names if name in record.requested or name not in case.requested]
    todo = [tensor for name in names for tensor in case.tensors_of[name] if is_bad(record.arrived.get(tensor))]
    seen: set[int] = set()
    while todo:
        tensor = todo.pop()
        edges = case.flow(number).consumers.get(tensor, [])
        spoiled = [index for index, slot in edges if is_bad(record.left.get((index, slot)))]
        if edges and not spoiled:
            yield trace.nodes[max(edges, key=lambda edge: getattr(record.left.get(edge), "norm", 0.0))[0]], tensor
        for index in spoiled:
            if index not in seen:
                seen.add(index)
                onward = [t for t in trace.nodes[index].outputs if is_bad(record.arrived.get(t))]
                todo += onward
                if not onward:
                    yield trace.nodes[index], None
