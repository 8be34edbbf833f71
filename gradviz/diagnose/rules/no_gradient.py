"""Parameters that get no gradient, or only zeros: one finding for each cause."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from typing import NamedTuple

from gradviz.diagnose import dead_units, queries
from gradviz.diagnose.advice import no_gradient as advice
from gradviz.diagnose.case import Case, line_of, site
from gradviz.diagnose.flow import CUTS, Barrier, Block, Flow
from gradviz.diagnose.results import Finding, Kind, Severity, State
from gradviz.diagnose.rules import culprits, harmless_zeros, leaks, unused
from gradviz.diagnose.rules.exceptions import claim_consequence
from gradviz.diagnose.rules.gradient_size import is_underflow
from gradviz.diagnose.verdict import raised_in_own_pass
from gradviz.trace.model import Node
from gradviz.trace.roles import Role

_MOST_CUTS_IN_A_ROW = 3
# These keep the work small in a trace with thousands of passes or causes.
_MOST_PASSES_SEARCHED = 8
_MOST_MERGED = 20


class _Lack(NamedTuple):
    """A parameter without a usable gradient."""

    name: str
    number: int  # of the pass to explain it by
    is_later_iteration: bool  # an earlier iteration of that pass gave it one


class _Excuse(NamedTuple):
    """Why a barrier does no harm. One of the fields is set."""

    gate: str | None = None  # a factor that starts at zero, and is trained
    is_ignored_shift: bool = False
    may_be_chance: bool = False  # a few units are off on a few examples
    is_not_asked: bool = False  # as for a teacher or a target network
    is_held_target: bool = False  # it is asked for, and only makes a target that must stay fixed


@dataclass(slots=True)
class _Cause:
    """One place in the code that blocks the gradient, with all the parameters behind it."""

    number: int  # of the pass
    barrier: Barrier
    rank: int  # how many other cuts the gradient meets first
    excuse: _Excuse | None
    is_later_iteration: bool
    names: dict[str, int] = field(default_factory=dict)  # to the parameter's tensor
    nodes: dict[int, Node] = field(default_factory=dict)


def findings(case: Case) -> Iterator[Finding]:
    """Sort the parameters without a gradient into the blocked, the unfollowed and the unconnected, and report each."""
    causes: dict[object, _Cause] = {}
    unfollowed: dict[tuple[bool, bool], list[_Lack]] = {}
    unconnected: dict[str, int] = {}
    failure = case.trace.failure
    may_go_without = failure is None or not failure.about_missing_gradients or raised_in_own_pass(case.trace)
    held_targets = cache(partial(leaks.held_targets, case))
    for lack in _lacking(case):
        name, number = lack.name, lack.number
        flow, state = case.flow(number), case.by_pass[number][name].state
        tensor = flow.main_tensor(case.tensors_of[name])
        barriers = [] if tensor is None else _worth_reporting(flow.barriers(tensor), state)
        if barriers and unused.is_differentiated_away(case, name, barriers[0], number):
            tensor, barriers = None, []
        if _is_unfollowed(case, lack, tensor, barriers):
            unfollowed.setdefault((case.trace.weights[name].trainable, case.must_flow(name)), []).append(lack)
        elif tensor is None and not lack.is_later_iteration and state is not State.UNKNOWN:
            unconnected[name] = number
        if tensor is not None:
            is_stopped = any(barrier.block is Block.STOP for barrier in barriers[:1])
            is_held = is_stopped and may_go_without and case.must_flow(name) and name in held_targets(number)
            _add_causes(case, causes, lack, tensor, barriers, is_held)
    merged = _merged(case, list(causes.values()))
    for cause in sorted(merged, key=lambda cause: (cause.rank, -len(cause.names), -cause.barrier.node.index)):
        yield _blocked(case, cause)
    for lacks in unfollowed.values():
        yield _not_followed(case, lacks)
    yield from unused.findings(case, unconnected)


def _lacking(case: Case) -> Iterator[_Lack]:
    """Find the parameters that have no usable gradient in the whole run, or that lose it in a later iteration."""
    passes = case.trace.passes
    for name, parameter in case.parameters.items():
        asking = case.asking.get(name, [])
        states = {number: case.by_pass[number][name].state for number in asking or range(len(passes))}
        if parameter.state in (State.NONE, State.ZERO) or (parameter.state is State.UNKNOWN and asking):
            if matching := case.died.get(name) or [
                number for number, state in states.items() if state is parameter.state
            ]:
                yield _Lack(name, _pass_that_uses(case, name, matching), is_later_iteration=False)
        elif parameter.state is State.FLOWING:
            first_flowing = {passes[n].stack: n for n in reversed(asking) if states[n] is State.FLOWING}
            for number in asking:
                if states[number] is State.NONE and first_flowing.get(passes[number].stack, number) < number:
                    yield _Lack(name, number, is_later_iteration=True)
                    break


def _pass_that_uses(case: Case, name: str, numbers: Sequence[int]) -> int:
    """Of these passes, the first whose loss depends on the parameter, or else the first."""
    for number in numbers[:_MOST_PASSES_SEARCHED]:
        if not case.flow(number).feeding.isdisjoint(case.tensors_of[name]):
            return number
    return numbers[0]


def _worth_reporting(barriers: list[Barrier], state: State) -> list[Barrier]:
    """Keep the first few cuts of a path, one for each line. A zero counts only where nothing is cut."""
    cuts: dict[object, Barrier] = {}
    for barrier in barriers:
        # What is off the tape behind another cut was, as a rule, left there because of that cut.
        if barrier.block in CUTS and not (cuts and barrier.block is Block.OFF_TAPE):
            cuts.setdefault(line_of(barrier.node), barrier)
    if cuts:
        return list(cuts.values())[:_MOST_CUTS_IN_A_ROW]
    return barriers[:1] if state is State.ZERO else []


def _is_unfollowed(case: Case, lack: _Lack, tensor: int | None, barriers: list[Barrier]) -> bool:
    """Whether autodiff did not follow the parameter: the pass says so, or nothing else explains the lack."""
    backward = case.trace.passes[lack.number]
    has_none = case.by_pass[lack.number][lack.name].state is State.NONE
    if tensor is None:
        return has_none and not backward.roots  # a training call that found nothing to train
    is_float = case.trace.tensors[case.tensors_of[lack.name][0]].differentiable
    return (has_none and not barriers) or (lack.name in backward.unwatched and is_float)


def _add_causes(
    case: Case, causes: dict[object, _Cause], lack: _Lack, tensor: int, barriers: list[Barrier], is_held: bool
) -> None:
    """Add the parameter to the cause of each barrier on its path."""
    flow = case.flow(lack.number)
    for rank, barrier in enumerate(barriers):
        is_zero_in_one_batch = lack.is_later_iteration and barrier.block not in CUTS
        if is_zero_in_one_batch or _belongs_to_another_rule(flow, barrier):
            continue
        excuse = _Excuse(is_held_target=True) if is_held else _excuse(case, flow, barrier, lack.name)
        key = (barrier.block, _place(flow, barrier), excuse)
        cause = causes.setdefault(key, _Cause(lack.number, barrier, rank, excuse, lack.is_later_iteration))
        if rank < cause.rank:
            cause.number, cause.barrier, cause.rank = lack.number, barrier, rank
        cause.names[lack.name] = tensor
        cause.nodes[barrier.node.index] = barrier.node


def _belongs_to_another_rule(flow: Flow, barrier: Barrier) -> bool:
    """Whether the real cause is a vanishing gradient, a derivative that raised, or a NaN."""
    if is_underflow(flow, barrier) or any(failure.node == barrier.node.index for failure in flow.backward.failures):
        return True
    if barrier.block is not Block.ZERO:
        return False
    values = [flow.trace.tensors[barrier.output].value]
    if queries.is_nonfinite(flow.backward.arrived.get(barrier.output)):
        values += [flow.trace.tensors[root].value for root in flow.roots]
    return any(map(queries.is_nonfinite, values))


def _excuse(case: Case, flow: Flow, barrier: Barrier, name: str) -> _Excuse | None:
    if barrier.block not in CUTS:
        if gate := harmless_zeros.zero_gate(flow, barrier):
            return _Excuse(gate=gate)
        if harmless_zeros.is_ignored_shift(case, flow, barrier, name):
            return _Excuse(is_ignored_shift=True)
        if dead_units.may_be_chance(case.trace, barrier, len(case.asking.get(name, ()))):
            return _Excuse(may_be_chance=True)
    return None if case.must_flow(name) else _Excuse(is_not_asked=True)


def _place(flow: Flow, barrier: Barrier) -> object:
    """A key that is equal for the barriers that one edit would remove."""
    node = barrier.node
    if barrier.block is Block.OFF_TAPE:  # one misplaced block of code, however many paths lead through it
        return node.link, node.label if node.role is Role.MOVE else "", flow.backward.stack
    return None if barrier.block is Block.CANCEL else site(node)


def _merged(case: Case, causes: list[_Cause]) -> list[_Cause]:
    """Fold each product that only multiplies by the zeros of another cause into that cause."""
    harmful = [cause for cause in causes if cause.barrier.block not in CUTS and cause.excuse is None]
    folded: set[int] = set()
    for cause in sorted(harmful, key=lambda cause: -cause.barrier.node.index)[:_MOST_MERGED]:
        factor = queries.zero_factor(case.trace, cause.barrier)
        if factor is None:
            continue
        made_of = set(queries.origins_of_zero(case.trace, factor))
        behind = Flow(case.trace, case.trace.passes[cause.number], [factor]).feeding
        for other in harmful:
            tensor = other.barrier.output
            is_cancelled = other.barrier.block is Block.CANCEL and tensor in behind
            if other is not cause and id(other) not in folded and (tensor in made_of or is_cancelled):
                other.names |= cause.names
                folded.add(id(cause))
                break
    return [cause for cause in causes if id(cause) not in folded]


def _blocked(case: Case, cause: _Cause) -> Finding:
    """Report a cut as an error and a zero as a warning, or either as a note if it has an excuse."""
    flow, names = case.flow(cause.number), case.in_order(cause.names)
    culprit, remarks = culprits.of_barrier(flow, cause.barrier), _remarks(cause)
    if names[0] in case.died:
        remarks.append(advice.died(len(case.died[names[0]])))
    if cause.barrier.block in CUTS:
        severity = Severity.ERROR if cause.excuse is None else Severity.INFO
        raised = None
        if (cause.excuse is None or cause.excuse.is_held_target) and cause.rank == 0:
            raised = claim_consequence(case, flow, cause.barrier)
        wording = advice.cut(case.trace, culprit.why, names, remarks, raised)
    elif cause.excuse is None:
        severity, wording = Severity.WARNING, advice.zero(culprit.why, names, remarks)
    else:
        severity, wording = Severity.INFO, advice.harmless_zero(culprit.why, culprit.node, names, remarks)
    nodes = [culprit.node, *cause.nodes.values()]
    path = flow.nodes_between(cause.names.values(), max(node.index for node in nodes))
    return case.finding(
        culprit.kind, severity, nodes, names, wording, source=culprit.source, path=path, number=cause.number
    )


def _remarks(cause: _Cause) -> list[str]:
    remarks = []
    if cause.rank:
        remarks.append(advice.BEHIND_ANOTHER_CUT)
    if cause.is_later_iteration:
        remarks.append(advice.ONLY_LATER)
    if cause.excuse is None:
        return remarks
    if cause.excuse.may_be_chance:
        return [*remarks, advice.TOO_FEW_EXAMPLES]
    if cause.excuse.gate is not None:
        return [*remarks, advice.starts_at_zero(cause.excuse.gate)]
    if cause.excuse.is_held_target:
        return [*remarks, advice.HELD_TARGET]
    return [*remarks, advice.ONLY_SHIFTS if cause.excuse.is_ignored_shift else advice.NOT_ASKED]


def _not_followed(case: Case, lacks: Sequence[_Lack]) -> Finding:
    """Report parameters that are frozen or unwatched, at the op that first uses or that made the first of them."""
    trace, (name, number, _) = case.trace, lacks[0]
    flow, names = case.flow(number), case.in_order(lack.name for lack in lacks)
    is_trainable, must_flow = trace.weights[name].trainable, case.must_flow(name)
    node = made_by = None
    path: set[int] = set()
    if (tensor := flow.main_tensor(case.tensors_of[name])) is not None:
        made_by = _maker_off_tape(flow, tensor) if is_trainable else None
        node = made_by or next((hop.node for hop in flow.path(tensor) if hop.node.role is not Role.READ), None)
        if node is not None:
            path = flow.nodes_between([tensor], node.index)
    raised = claim_consequence(case, flow) if must_flow else None
    if is_trainable:
        wording = advice.not_watched(trace, names, name, made_by, raised)
    else:
        wording = advice.frozen(trace, names, not flow.backward.roots, raised)
    severity = Severity.ERROR if must_flow else Severity.INFO
    if node is None:
        source = flow.backward.stack.source
        return case.finding(Kind.NOT_RECORDED, severity, [], names, wording, source=source, number=number)
    return case.finding(Kind.NOT_RECORDED, severity, [node], names, wording, path=path, number=number)


def _maker_off_tape(flow: Flow, tensor: int) -> Node | None:
    """The op that computed a parameter outside the tape, as `w = w - step` does."""
    node = flow.trace.producer(tensor)
    if node.inputs and node.role is not Role.ASSIGN and flow.backward.tape not in node.tapes:
        return node
    return None
