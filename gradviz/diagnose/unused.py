"""Parameters with no data path to the loss."""

from __future__ import annotations

from collections.abc import Iterator

from gradviz.diagnose import words
from gradviz.diagnose.case import Case, site
from gradviz.diagnose.failures import consequence
from gradviz.diagnose.flow import Barrier, Block
from gradviz.diagnose.results import Finding, Kind, Severity
from gradviz.trace.model import Node
from gradviz.trace.roles import Role

_MOST_DEAD_ENDS = 2  # beyond this, the one cause is a loss that ignores the model
_SUMS = frozenset({Role.ADD, Role.SUM, Role.MEAN})


def unused_findings(case: Case, unused: list[tuple[str, int]]) -> Iterator[Finding]:
    if not unused:
        return
    ends = _dead_ends(case, {name for name, _ in unused})
    shifts = [(name, number) for name, number in unused if name in ends and _is_lost_shift(case, ends[name], number)]
    if shifts:
        yield _shift_note(case, shifts, ends)
        unused = [each for each in unused if each not in shifts]
        ends = {name: ends[name] for name, _ in unused if name in ends}
    are_few = len({site(node) for node in ends.values()}) <= _MOST_DEAD_ENDS
    groups: dict[object, list[tuple[str, int]]] = {}
    for name, number in unused:
        place = None if name not in ends else site(ends[name]) if are_few else ()
        groups.setdefault((case.must_flow(name), place), []).append((name, number))
    for members in groups.values():
        names, number = case.in_order(name for name, _ in members), members[0][1]
        nodes = sorted({ends[name] for name in names if name in ends}, key=lambda node: -node.index)
        backward, must_flow = case.trace.passes[number], case.must_flow(names[0])
        subject = words.group(names)[0]
        if nodes:
            evidence = f"The branch from {subject} ends here, and the loss ignores it."
            fix = (
                "Feed this result onward: look for a variable that is overwritten, or a line that takes the wrong one."
            )
        else:
            evidence = f"{words.says(names, 'is')} never read on the way to the loss."
            fix = case.phrase(
                "never read",
                "Call the layer that holds it, or leave it out of the parameters; `ignore=` silences this.",
            )
        if not case.trace.weights[names[0]].is_variable:
            fix = "Compute the loss from this very tensor: one from another forward pass is not the same."
        extra = consequence(case, case.flow(number), None) if must_flow else "No pass asks for its gradient."
        refusal = case.phrase("no gradient", "")  # of an engine that needs a gradient for every parameter
        yield case.finding(
            Kind.UNUSED,
            Severity.ERROR if must_flow or refusal else Severity.INFO,
            nodes,
            names,
            f"{words.says(names, 'is')} not connected to the loss",
            " ".join(filter(None, (evidence, extra, refusal))),
            fix,
            source=None if nodes else case.trace.weights[names[0]].made_at.source or backward.stack.source,
            path=(case.trace.tensors[tensor].producer for name in names for tensor in case.tensors_of[name]),
            number=number,
        )


def is_differentiated_away(case: Case, name: str, barrier: Barrier, number: int) -> bool:
    """Some backends list a sum's terms among the inputs of its derivative, which does not depend on them."""
    forward = barrier.node.derivative_of
    if barrier.block is not Block.NO_DERIVATIVE or forward is None or case.trace.nodes[forward].role not in _SUMS:
        return False
    end = _dead_ends(case, {name}).get(name)
    return end is not None and _is_lost_shift(case, end, number)


def _is_lost_shift(case: Case, end: Node, number: int) -> bool:
    """Whether the branch ends in a bias of a function whose derivative, and not whose value, makes the loss."""
    trace = case.trace
    if trace.failure is not None or case.phrase("no gradient", ""):
        return False  # the missing gradient stops the program
    if end.role is not Role.ADD and end.bias is None:
        return False
    differentiated = {trace.producer(tensor).derivative_of for tensor in case.flow(number).feeding}
    shifted = set(end.outputs)
    for node in trace.nodes[end.index :]:
        if node is end or (node.role is not Role.SHAPE and not shifted.isdisjoint(node.inputs)):
            if node.index in differentiated:
                return True
            shifted.update(node.outputs)
    # An addition's derivative may be no op at all. The inner pass came through it if there was no other way.
    for tensor in end.inputs if end.role is Role.ADD else ():
        if trace.producer(tensor).index in differentiated and trace.producer(tensor).role is not Role.READ:
            users = (n for n in trace.nodes if tensor in n.inputs and n.derivative_of is None)
            return all(node is end or node.role is Role.SHAPE for node in users)
    return False


def _shift_note(case: Case, shifts: list[tuple[str, int]], ends: dict[str, Node]) -> Finding:
    names = case.in_order(name for name, _ in shifts)
    return case.finding(
        Kind.UNUSED,
        Severity.INFO,
        [ends[name] for name in names],
        names,
        f"{words.says(names, 'is')} not connected to the loss",
        "The loss uses only derivatives of this output, and a constant that is added to it does not change them.",
        "Nothing to do, unless the output's level matters: then add a term on its value, such as a boundary condition.",
        number=shifts[0][1],
    )


def _dead_ends(case: Case, names: set[str]) -> dict[str, Node]:
    """For each parameter, the end of its lost branch: the last op after it that takes one of these parameters."""
    trace = case.trace
    carriers = {tensor for name in names for tensor in case.tensors_of[name]}
    users: set[int] = set()
    for node in trace.nodes:
        if node.role is not Role.SHAPE and node.derivative_of is None and not carriers.isdisjoint(node.inputs):
            if node.role is not Role.READ:
                users.add(node.index)
            if node.role is Role.READ or (node.role in (Role.MOVE, Role.CAST) and len(node.inputs) == 1):
                carriers.update(node.outputs)
    last: dict[int, int] = {}
    for node in reversed(trace.nodes):
        onward = max((last.get(tensor, -1) for tensor in node.outputs), default=-1)
        end = onward if onward >= 0 or node.index not in users else node.index
        for tensor in node.inputs if end >= 0 and node.role is not Role.SHAPE else ():
            last[tensor] = max(last.get(tensor, -1), end)
    firsts = ((name, next((last[t] for t in case.tensors_of[name] if t in last), None)) for name in names)
    return {name: trace.nodes[end] for name, end in firsts if end is not None}
