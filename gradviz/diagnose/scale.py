"""Gradients that vanish or explode: located along the chain of tensors that carries most of the gradient."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from gradviz.diagnose import words, zeros
from gradviz.diagnose.case import Case, site
from gradviz.diagnose.flow import Flow
from gradviz.diagnose.results import Finding, Kind, Severity, State
from gradviz.trace.model import Node
from gradviz.trace.roles import Role

# All in powers of ten.
_STARVED = 5.0  # below the best-fed parameter
_ALL_STARVED = -6.0  # the norm under which even the best-fed one is starved
_ENORMOUS = 5.0  # a parameter's norm
_DRIFT = 4.0  # along a chain
_ABRUPT = 4.5  # at one op
_MILD = 7.0  # along a short chain
_FEWEST_REPEATS = 3
_MILD_REPEATS = 5
_SOLVED = 1e-3  # under this loss, tiny gradients are success
_SATURATES = frozenset({Role.SQUASH, Role.SOFTMAX, Role.EXP})
_CARRIES = frozenset({Role.READ, Role.CAST, Role.MOVE})


@dataclass(slots=True)
class _Link:
    """One op of a chain, with how far the gradient's norm falls on the way back."""

    node: Node
    slot: int
    output: int
    through_op: float
    in_sum: float  # when the input's gradients from all its consumers are added
    fall: float  # both together


class _Chains:
    """From each tensor toward the loss, always along the edge with the largest gradient."""

    def __init__(self, flow: Flow) -> None:
        self.flow = flow
        arrived, left, log, inf = flow.backward.arrived, flow.backward.left, math.log10, math.inf
        self.level = levels = {tensor: log(stats.norm) for tensor, stats in arrived.items() if 0 < stats.norm < inf}
        self.growth: dict[int, float] = {}  # on the way back, with no single op counting for more than a factor of 10
        self._best: dict[int, tuple[float, Node, int, int]] = {}  # a share of the gradient, its edge, and their output
        growth, best = self.growth, self._best
        for node in reversed(flow.nodes):
            output = None
            for tensor in node.outputs:
                if (level := levels.get(tensor)) is None:
                    continue
                if (edge := best.get(tensor)) is None:
                    growth[tensor] = 0.0
                else:
                    step = level - levels[edge[3]]
                    growth[tensor] = growth[edge[3]] + (-1.0 if step < -1.0 else 1.0 if step > 1.0 else step)
                if output is None or level > levels[output]:
                    output = tensor
            if output is None:
                continue
            for slot, tensor in enumerate(node.inputs):
                share = left.get((node.index, slot))
                if share is not None and (best[tensor][0] if tensor in best else 0.0) < share.norm < inf:
                    best[tensor] = (share.norm, node, slot, output)
        self._ranges: dict[int, tuple[float, float]] = {}

    def links(self, tensor: int) -> Iterator[_Link]:
        best, levels = self._best, self.level
        while tensor in best and tensor in levels:
            norm, node, slot, output = best[tensor]
            share, start, end = math.log10(norm), levels[tensor], levels[output]
            yield _Link(node, slot, output, end - share, share - start, end - start)
            tensor = output

    def range_from(self, start: int) -> tuple[float, float]:
        """The lowest and the highest level between a tensor and the loss."""
        ranges, way, tensor = self._ranges, [start], start
        while tensor not in ranges and tensor in self._best:
            way.append(tensor := self._best[tensor][3])
        low, high = ranges.get(tensor, (math.inf, -math.inf))
        for tensor in reversed(way):
            level = self.level[tensor]
            low, high = ranges[tensor] = (level if level < low else low, level if level > high else high)
        return low, high

    def entry(self, tensors: list[int]) -> int | None:
        """Where a parameter joins the activations. Its own gradient may be small by symmetry; theirs is not."""
        tensor = max((t for t in tensors if t in self.level), key=self.level.__getitem__, default=None)
        links = () if tensor is None else self.links(tensor)
        first = next((link for link in links if link.node.role not in _CARRIES), None)
        if first is None:
            return None
        return first.node.inputs[first.slot] if first.node.role in _SATURATES else first.output


def findings(case: Case) -> Iterator[Finding]:
    reported: set[tuple[Kind, object]] = set()
    for number in case.distinct_passes:
        if case.trace.passes[number].failures:
            continue
        chains = _Chains(case.flow(number))
        for finding in filter(None, (_vanishing(case, chains, number), _exploding(case, chains, number))):
            if (finding.kind, finding.source) not in reported:
                reported.add((finding.kind, finding.source))
                yield finding


def _levels(case: Case, number: int) -> dict[str, float]:
    backward = case.trace.passes[number]
    norms = ((name, backward.gradients.get(name)) for name in backward.requested)
    scale = backward.loss_scale or 1.0
    return {name: math.log10(s.norm / scale) for name, s in norms if s and s.is_finite and not s.is_zero}


def _vanishing(case: Case, chains: _Chains, number: int) -> Finding | None:
    flow, levels = chains.flow, _levels(case, number)
    top = max(levels.values(), default=0.0)
    entries: dict[str, int] = {}
    for name, level in levels.items():
        entry = chains.entry(case.tensors_of[name]) if level < top - _STARVED or top < _ALL_STARVED else None
        if entry is not None and chains.range_from(entry)[1] - chains.level[entry] > _DRIFT:
            entries[name] = entry
    for name in flow.backward.requested:
        is_zero = name in case.parameters and case.parameters[name].state is State.ZERO
        start = flow.main_tensor(case.tensors_of[name]) if is_zero else None
        barriers = [] if start is None else flow.barriers(start)
        if barriers and zeros.is_underflow(flow, barriers[0]):
            entries[name] = barriers[0].output
    if entries and top < _ENORMOUS:
        start = min(entries.values(), key=chains.level.__getitem__)
        links = list(chains.links(start))
        has_underflowed = not entries.keys() <= levels.keys()
        return _abrupt(case, flow, links, entries, number) or _drift(
            case, chains, start, 1, set(entries), number, has_underflowed
        )
    start = min(chains.growth, key=chains.growth.__getitem__, default=None)
    return None if start is None or top >= _ENORMOUS else _drift(case, chains, start, 1, set(), number)


def _exploding(case: Case, chains: _Chains, number: int) -> Finding | None:
    names = {name for name, level in _levels(case, number).items() if level > _ENORMOUS}
    start = max(chains.growth, key=chains.growth.__getitem__, default=None)
    return None if start is None else _drift(case, chains, start, -1, names, number)


def _abrupt(case: Case, flow: Flow, links: list[_Link], names: dict[str, int], number: int) -> Finding | None:
    """One op, or one sum, does nearly all of it."""
    total = sum(max(link.fall, 0.0) for link in links)
    link = max(links, key=lambda link: max(link.through_op, link.in_sum), default=None)
    if link is None or max(link.through_op, link.in_sum) < max(_ABRUPT, total / 2):
        return None
    node, subject, kind, severity = link.node, words.group(case.in_order(names))[0], Kind.VANISHING, Severity.WARNING
    fall = f" There the gradient shrinks by a factor of {10**link.through_op:.0e}."
    if _is_solved(flow):
        return None
    if link.in_sum > link.through_op:
        account = zeros.describe_cancellation(case, flow, node.inputs[link.slot], "rounding noise")
        kind, node, evidence, fix = Kind.ZERO_GRADIENT, account.node, account.evidence, account.fix
    elif node.role in _SATURATES:
        evidence, fix = zeros.describe_saturation(case, node, link.slot)
        kind, evidence = Kind.VANISHING if "saturated" in evidence else Kind.ZERO_GRADIENT, evidence + fall
    elif node.role is Role.ADD:
        return None  # a shift that a later normalisation removes
    else:
        severity, fix = Severity.INFO, "Nothing to do if that factor starts small on purpose, as a layer scale does."
        evidence = f"{words.op_as_typed(node)} scales by a tiny factor.{fall}"
    title = f"{words.op_name(node)} leaves {subject} almost no gradient"
    return case.finding(kind, severity, [node], names, title, evidence, fix, path=_path(links, node), number=number)


def _is_solved(flow: Flow) -> bool:
    """A tiny loss made of tiny parts. The mean of a normalised output is tiny too, but its parts are not."""
    node = flow.trace.producer(flow.roots[0])
    parts = flow.trace.tensors[node.inputs[0]].value if node.role in (Role.MEAN, Role.SUM) else None
    return (
        flow.backward.loss is not None
        and abs(flow.backward.loss) < _SOLVED
        and (parts is None or parts.norm < _SOLVED * parts.size)
    )


def _path(links: list[_Link], last: Node) -> list[int]:
    return [link.node.index for link in links if link.node.index <= last.index]


def _drift(
    case: Case, chains: _Chains, start: int, sign: int, names: set[str], number: int, is_sure: bool = False
) -> Finding | None:
    """`sign` is 1 for a gradient that falls on its way back, and -1 for one that grows."""
    end_level = chains.range_from(start)[sign > 0]
    if not is_sure and sign * (end_level - chains.level[start]) <= _DRIFT:
        return None
    links = list(chains.links(start))
    by_op: dict[str, list[_Link]] = defaultdict(list)
    for link in links:
        by_op[link.node.op].append(link)

    def change(some: list[_Link]) -> float:
        return sign * sum([link.fall for link in some])

    def repeated_change(some: list[_Link]) -> float:
        """Without the largest link, since a squared loss makes one as large as the whole drift."""
        return change(some) - max([sign * link.fall for link in some])

    repeats = max(by_op.values(), key=change if is_sure else repeated_change, default=[])
    repeats = [link for link in repeats if sign * link.fall > 0]
    is_spread = len(repeats) >= _FEWEST_REPEATS and repeated_change(repeats) > _DRIFT / 2
    if not repeats or not (is_sure or is_spread):
        return None
    by_site: dict[object, list[_Link]] = defaultdict(list)
    for link in repeats:
        by_site[site(link.node)].append(link)
    node = max(max(by_site.values(), key=change), key=lambda link: sign * link.fall).node
    factor = 10 ** (-sign * change(repeats) / len(repeats))
    evidence = (
        f"On its way back the gradient's norm {'falls' if sign > 0 else 'grows'} from {10**end_level:.1e} to "
        f"{10 ** chains.level[start]:.1e}. It passes {words.op_as_typed(node)} {len(repeats)} times, "
        f"which multiplies it by about {words.number(factor)} each time."
    )
    kind, verb = (Kind.VANISHING, "vanishes") if sign > 0 else (Kind.EXPLODING, "explodes")
    # A stack of normalisations amplifies at initialisation, the more so the smaller the batch, and trains all the same.
    is_normalising = sign < 0 and "norm" in f"{node.op} {node.scope.type_name if node.scope else ''}".lower()
    if is_normalising and not names:
        return None
    if names:
        evidence += (
            f" {words.says(case.in_order(names), 'is')} left with {'almost none' if sign > 0 else 'an enormous one'}."
        )
    else:
        evidence += " Every parameter's total gradient is still of ordinary size."
    nodes = [node, *(link.node for link in repeats)]
    # A few small initial matrices, as around a narrow transformer's queries, cost this much and are soon outgrown.
    is_mild = sign > 0 and not is_sure and len(repeats) < _MILD_REPEATS and end_level - chains.level[start] < _MILD
    severity = Severity.WARNING if names and not (is_normalising or is_mild) else Severity.INFO
    title = f"The gradient {verb} along {words.op_name(node)}"
    fix = (
        _drift_fix(case, node, sign, is_normalising)
        if names
        else "Nothing to do, unless the model must learn from its earliest steps."
    )
    return case.finding(
        kind, severity, nodes, names, title, evidence, fix, path=_path(links, repeats[-1].node), number=number
    )


def _drift_fix(case: Case, node: Node, sign: int, is_normalising: bool) -> str:
    if is_normalising:
        return "Nothing to do, unless training uses a batch this small: then normalise over more elements."
    if sign < 0:
        return (
            "Scale the initial weights by 1/sqrt(fan-in), or make a recurrent matrix orthogonal. "
            f"Clipping (`{case.spell('clip_gradients')}`) limits the damage."
        )
    if node.role is Role.SQUASH:
        return "Use ReLU with He-initialised weights, or add skip connections: `x = x + block(x)`."
    return "Start from larger weights, of scale sqrt(2/fan-in), or add skip connections: `x = x + block(x)`."
