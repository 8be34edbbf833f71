"""Parameters that get no gradient, or only zeros: one finding for each cause."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

from gradviz.diagnose import words, zeros
from gradviz.diagnose.case import Case, site
from gradviz.diagnose.cuts import describe_cut
from gradviz.diagnose.failures import consequence
from gradviz.diagnose.flow import CUTS, Barrier, Block, Flow
from gradviz.diagnose.results import Finding, Kind, Severity, State
from gradviz.diagnose.unused import is_differentiated_away, unused_findings
from gradviz.trace.model import Node
from gradviz.trace.roles import Role

_STARVED = (State.NONE, State.ZERO)
_MOST_IN_A_ROW = 3
_MOST_MERGED = 20


@dataclass(slots=True)
class _Cause:
    number: int  # of the pass
    barrier: Barrier
    rank: int  # 0 for the barrier that the gradient really reaches
    harmless: str | None = None
    names: dict[str, int] = field(default_factory=dict)  # to the parameter's tensor
    nodes: dict[int, Node] = field(default_factory=dict)
    is_later_iteration: bool = False


def findings(case: Case) -> Iterator[Finding]:
    causes: dict[object, _Cause] = {}
    unfollowed: dict[tuple[bool, bool], list[tuple[str, int]]] = {}
    unused: list[tuple[str, int]] = []
    for name, number, is_later in _starved(case):
        weight, backward = case.trace.weights[name], case.trace.passes[number]
        flow = case.flow(number)
        tensor = flow.main_tensor(case.tensors_of[name])
        state = case.by_pass[number][name].state
        barriers = [] if tensor is None else _relevant(flow, flow.barriers(tensor), state)
        if barriers and is_differentiated_away(case, name, barriers[0], number):
            tensor, barriers = None, []
        is_unfollowed = name in backward.unwatched and case.trace.tensors[case.tensors_of[name][0]].differentiable
        has_whole_path = state is State.NONE and not barriers and (tensor is not None or not backward.roots)
        if has_whole_path or (is_unfollowed and tensor is not None):
            unfollowed.setdefault((weight.trainable, case.must_flow(name)), []).append((name, number))
        elif tensor is None and not is_later and state is not State.UNKNOWN:
            unused.append((name, number))
        for rank, barrier in enumerate(barriers):
            if tensor is None or (is_later and barrier.block not in CUTS) or zeros.is_underflow(flow, barrier):
                continue
            if any(failure.node == barrier.node.index for failure in backward.failures):
                continue  # the missing rule is the cause
            result = case.trace.tensors[barrier.output].value
            if barrier.block is Block.ZERO and result is not None and not result.is_finite:
                continue  # the NaN is the cause
            harmless = None if barrier.block in CUTS else zeros.why_harmless(case, flow, barrier, name)
            if not case.must_flow(name):
                harmless = harmless or "No pass asks for its gradient, so this looks meant."
            key = (barrier.block, _place(flow, barrier), harmless)
            cause = causes.setdefault(key, _Cause(number, barrier, rank, harmless, is_later_iteration=is_later))
            if rank < cause.rank:
                cause.number, cause.barrier, cause.rank = number, barrier, rank
            cause.names[name] = tensor
            cause.nodes[barrier.node.index] = barrier.node
    ordered = sorted(_merged(case, list(causes.values())), key=lambda c: (c.rank, -len(c.names), -c.barrier.node.index))
    yield from (_finding(case, cause) for cause in ordered)
    for (trainable, must_flow), starved in unfollowed.items():
        yield _not_followed(case, starved, trainable, must_flow)
    yield from unused_findings(case, unused)


def _starved(case: Case) -> Iterator[tuple[str, int, bool]]:
    """Each starved parameter, the pass to explain it by, and whether an earlier iteration of that pass fed it."""
    passes = case.trace.passes
    for name, parameter in case.parameters.items():
        owners = [number for number, backward in enumerate(passes) if name in backward.requested]
        states = {number: case.by_pass[number][name].state for number in owners or range(len(passes))}
        if parameter.state in _STARVED or (parameter.state is State.UNKNOWN and owners):
            matching = [number for number, state in states.items() if state is parameter.state]
            feeding = (n for n in matching[:8] if not case.flow(n).feeding.isdisjoint(case.tensors_of[name]))
            if matching:
                yield name, next(feeding, matching[0]), False
        elif parameter.state is State.FLOWING:
            fed = {passes[number].stack: number for number in reversed(owners) if states[number] is State.FLOWING}
            later = (n for n in owners if states[n] is State.NONE and fed.get(passes[n].stack, n) < n)
            if (number := next(later, None)) is not None:
                yield name, number, True


def _relevant(flow: Flow, barriers: list[Barrier], state: State) -> list[Barrier]:
    """The cuts in a row, one for each line. Zeros count only where nothing is cut."""
    cuts: dict[object, Barrier] = {}
    for barrier in barriers:
        # What is off the tape behind another cut was, as a rule, left there because of that cut.
        if barrier.block in CUTS and not (cuts and barrier.block is Block.OFF_TAPE):
            cuts.setdefault(site(barrier.node)[:2], barrier)
    return list(cuts.values())[:_MOST_IN_A_ROW] or (barriers[:1] if state is State.ZERO else [])


def _place(flow: Flow, barrier: Barrier) -> object:
    if barrier.block is Block.OFF_TAPE:  # one misplaced block of code, however many roads lead through it
        return barrier.node.link, barrier.node.label if barrier.node.role is Role.MOVE else "", flow.backward.stack
    return site(barrier.node) if barrier.block is not Block.CANCEL else None


def _merged(case: Case, causes: list[_Cause]) -> list[_Cause]:
    """An op that only multiplies by the zeros which an earlier fault made is that fault's victim."""
    harmful = [cause for cause in causes if cause.barrier.block not in CUTS and not cause.harmless]
    victims = set()
    for cause in sorted(harmful, key=lambda cause: -cause.barrier.node.index)[:_MOST_MERGED]:
        factor = zeros.zero_factor(case.trace, cause.barrier)
        if factor is None:
            continue
        made_of = set(zeros.origins_of_zero(case.trace, factor))
        behind = Flow(case.trace, case.trace.passes[cause.number], [factor]).feeding
        for other in harmful:
            tensor = other.barrier.output
            is_cancelled = other.barrier.block is Block.CANCEL and tensor in behind
            if other is not cause and id(other) not in victims and (tensor in made_of or is_cancelled):
                other.names |= cause.names
                victims.add(id(cause))
                break
    return [cause for cause in causes if id(cause) not in victims]


def _finding(case: Case, cause: _Cause) -> Finding:
    flow, barrier, names = case.flow(cause.number), cause.barrier, case.in_order(cause.names)
    is_cut = barrier.block in CUTS
    account = describe_cut(case, flow, barrier) if is_cut else zeros.describe_zero(case, flow, barrier)
    subject = words.group(names)[0]
    title = (
        f"{account.cause} cuts {subject} off from the loss"
        if is_cut
        else f"{account.cause} zeroes the gradient of {subject}"
    )
    is_harmless_zero = bool(cause.harmless) and not is_cut
    sentences = [
        f"The gradient leaves {words.op_as_typed(account.node)} as zeros." if is_harmless_zero else account.evidence
    ]
    if cause.rank:
        sentences.append("It stands behind another cut, and will starve these parameters once that one is mended.")
    if cause.is_later_iteration:
        sentences.append("The first iteration had a gradient; a later one has none.")
    severity = Severity.INFO if cause.harmless else Severity.ERROR if is_cut else Severity.WARNING
    sentences.append(cause.harmless or (consequence(case, flow, barrier) if is_cut and not cause.rank else ""))
    return case.finding(
        account.kind,
        severity,
        [account.node, *cause.nodes.values()],
        names,
        title,
        " ".join(filter(None, sentences)),
        "Nothing to do." if is_harmless_zero else account.fix,
        source=account.source,
        path=flow.nodes_between(cause.names.values(), max(account.node.index, *cause.nodes)),
        number=cause.number,
    )


def _not_followed(case: Case, starved: list[tuple[str, int]], trainable: bool, must_flow: bool) -> Finding:
    """The path is whole, but the tape did not follow the parameter."""
    names, number = case.in_order(name for name, _ in starved), starved[0][1]
    flow, weight = case.flow(number), case.trace.weights[starved[0][0]]
    tensor = flow.main_tensor(case.tensors_of[weight.name])
    nodes = [] if tensor is None else [hop.node for hop in flow.path(tensor) if hop.node.role is not Role.READ][:1]
    made_by = None if tensor is None else case.trace.producer(tensor)
    account: tuple[str, str, str]
    if not trainable:
        idle = " So this training call has nothing to train." if not flow.backward.roots else ""
        fix = (
            f"Unfreeze it (`{case.spell('unfreeze', 'layer')}`) before this call, or create the variable as trainable."
        )
        account = (f"{words.says(names, 'is')} frozen", f"Frozen weights get no gradient.{idle}", fix)
    elif (
        made_by is not None
        and made_by.inputs
        and made_by.role is not Role.ASSIGN
        and flow.backward.tape not in made_by.tapes
    ):
        nodes = [made_by]
        evidence = (
            f"`{weight.name}` is a plain tensor that {words.op_name(made_by)} made off the tape, "
            "and the tape does not watch it."
        )
        fix = f"If it is a variable that this line rebinds, update it in place: `{case.spell('update', weight.name)}`. "
        account = (
            f"{words.says(names, 'is')} not watched",
            evidence,
            fix + f"Otherwise call `{case.spell('watch', weight.name)}`.",
        )
    else:
        evidence = (
            f"The tape was not watching `{weight.name}` when this op used it. "
            "It watches only trainable variables by itself."
        )
        fix = f"Call `{case.spell('watch', weight.name if weight.name.isidentifier() else 'x')}` before the first use."
        account = (f"{words.says(names, 'is')} not watched", evidence, fix)
    if trainable and (unwatched := case.phrase("unwatched", "")):
        fix = f"Call `{case.spell('watch', weight.name)}` before the first use."
        account = (f"{words.says(names, 'is')} not watched", unwatched.replace("{x}", weight.name), fix)
    title, evidence, fix = account
    message = " ".join(filter(None, [evidence, consequence(case, flow, None) if must_flow else ""]))
    severity = Severity.ERROR if must_flow else Severity.INFO
    source = None if nodes else flow.backward.stack.source
    path = flow.nodes_between([tensor], nodes[0].index) if nodes and tensor is not None else ()
    return case.finding(
        Kind.NOT_RECORDED, severity, nodes, names, title, message, fix, source=source, path=path, number=number
    )
