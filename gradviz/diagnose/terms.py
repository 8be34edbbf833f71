"""Terms of the loss that depend on parameters and send them no gradient."""

from __future__ import annotations

import math
from collections.abc import Iterator

from gradviz.diagnose import words
from gradviz.diagnose.case import Case, site
from gradviz.diagnose.cuts import describe_cut
from gradviz.diagnose.flow import CUTS, Block, Flow
from gradviz.diagnose.results import Finding, Severity, State
from gradviz.diagnose.zeros import describe_zero
from gradviz.trace.model import Node
from gradviz.trace.roles import Role

_SUMS = frozenset({Role.ADD, Role.SUBTRACT})
_LINEAR = frozenset({*_SUMS, Role.NEGATE, Role.SUM, Role.MEAN, Role.CAST, Role.MOVE, Role.MULTIPLY, Role.DIVIDE})
_ALWAYS_FLAT = frozenset({Role.SIGN, Role.ROUND, Role.SOFTMAX})
_MOST_TERMS = 20


def findings(case: Case) -> Iterator[Finding]:
    reported = {site(case.trace.nodes[index]) for index in case.covered}
    for number in case.distinct_passes:
        flow = case.flow(number)
        if flow.backward.projected or flow.backward.failures or not _may_have_terms(flow):
            continue
        dependent = flow.descendants(flow.backward.requested)
        live = _live(flow, dependent)
        for term, _ in zip(_dead_terms(flow, dependent, live), range(_MOST_TERMS), strict=False):
            finding = _finding(case, number, term, dependent - live, reported)
            if finding is not None:
                yield finding


def _may_have_terms(flow: Flow) -> bool:
    """A look at the last few ops, which for a loss of one term saves two sweeps over all of them."""
    todo, seen = list(flow.roots), set[int]()
    while todo:
        tensor = todo.pop()
        node = flow.trace.producer(tensor)
        if tensor not in seen and node.role in _LINEAR:
            seen.add(tensor)
            floats = [t for t in node.inputs if flow.trace.tensors[t].differentiable]
            if len(floats) > 1 and node.role not in (Role.MULTIPLY, Role.DIVIDE) and _rank(flow, tensor) <= 1:
                return True
            todo += floats
    return False


def _live(flow: Flow, dependent: set[int]) -> set[int]:
    """The tensors from which a gradient can get to a parameter."""
    requested, tensors = set(flow.backward.requested), flow.trace.tensors
    live: set[int] = set()
    for node in flow.nodes:
        for output in node.outputs:
            if output not in dependent:
                continue
            passing = (
                slot for slot, t in enumerate(node.inputs) if t in live and flow.block(node, slot, output) is None
            )
            if tensors[output].parameter in requested or next(passing, None) is not None:
                live.add(output)
    return live


def _dead_terms(flow: Flow, dependent: set[int], live: set[int]) -> Iterator[int]:
    """Walks down from the loss for as long as it is a weighted sum."""
    trace = flow.trace
    todo, seen = [root for root in flow.roots if root in live], set[int]()
    while todo:
        tensor = todo.pop()
        node = trace.producer(tensor)
        if tensor in seen or node.role not in _LINEAR:
            continue
        seen.add(tensor)
        living = [t for t in node.inputs if t in live]
        dead = [t for t in node.inputs if t in dependent and t not in live]
        if node.role in (Role.MULTIPLY, Role.DIVIDE) and (len(living) > 1 or any(_rank(flow, t) for t in dead)):
            continue
        # A list of losses is summed by stacking it. Wider sums are residual paths and offsets, not terms.
        is_sum = node.role in _SUMS or (node.role is Role.MOVE and all(_rank(flow, t) == 0 for t in node.inputs))
        if is_sum and _rank(flow, tensor) <= 1:
            yield from (t for t in dead if trace.tensors[t].differentiable)
        todo += living


def _rank(flow: Flow, tensor: int) -> int:
    return sum(length != 1 for length in flow.trace.tensors[tensor].shape)


def _finding(case: Case, number: int, term: int, dead: set[int], reported: set[tuple[str, int, str]]) -> Finding | None:
    whole = case.flow(number)
    flow = Flow(case.trace, whole.backward, [term])
    names = flow.parameters_behind([term]).intersection(whole.backward.requested)
    start = flow.main_tensor(tensor for name in names for tensor in case.tensors_of[name])
    barriers = [] if start is None else [b for b in flow.barriers(start) if b.block is not Block.CANCEL]
    if start is None or not barriers or site(barriers[0].node) in reported:
        return None
    barrier = barriers[0]
    if barrier.node.role is Role.STOP and barrier.node.label:
        return None  # a library's own trick, such as the shift in logsumexp
    if _only_guards_a_range(flow, start) or any(case.parameters[name].state is State.NONFINITE for name in names):
        return None
    if barrier.block is Block.ZERO and barrier.node.role is Role.POWER:
        return None  # a penalty or a prior at its minimum
    reported.add(site(barrier.node))
    account = describe_cut(case, flow, barrier) if barrier.block in CUTS else describe_zero(case, flow, barrier)
    value = case.trace.tensors[term].value
    size = f" (worth {words.value_range(value)})" if value is not None and math.prod(value.shape) == 1 else ""
    effect = f"So the term of the loss made{words.place(case.trace.producer(term))}{size} has no effect on training"
    is_inactive = barrier.block is Block.ZERO and barrier.node.role not in _ALWAYS_FLAT
    if is_inactive and _rank(flow, term):
        return None  # labels of 0 switch off half of every cross-entropy
    is_meant = barrier.block is Block.STOP or is_inactive or _serves_elsewhere(whole, term, barrier.node, dead)
    return case.finding(
        account.kind,
        Severity.INFO if is_meant else Severity.WARNING,
        [account.node],
        names,
        f"{account.cause} {'silences' if is_inactive else 'cuts off'} a term of the loss",
        f"{account.evidence} {effect}{' on this batch' if is_inactive else ''}.",
        account.fix,
        source=account.source,
        path=flow.nodes_between([start], account.node.index),
        number=number,
    )


def _only_guards_a_range(flow: Flow, start: int) -> bool:
    """A uniform density is a constant inside its bounds, and infinite outside them."""
    selects = (hop.node for hop in flow.path(start) if hop.node.role is Role.SELECT and hop.slot == 0)
    values = (flow.trace.tensors[tensor].value for node in selects for tensor in node.inputs[1:])
    return any(value is not None and math.isinf(value.norm) for value in values)


def _serves_elsewhere(whole: Flow, term: int, cut: Node, dead: set[int]) -> bool:
    """Labels or shifts made from the model's output may also enter a constant term, such as their own entropy."""
    after = list(cut.outputs)
    seen = {*after, term}
    for tensor in after:
        for index, _ in whole.consumers.get(tensor, ()) if tensor != term else ():
            outputs = whole.trace.nodes[index].outputs
            if dead.isdisjoint(outputs):
                return True
            after += [each for each in outputs if each not in seen]
            seen.update(outputs)
    return False
