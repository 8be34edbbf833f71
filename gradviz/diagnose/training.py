"""Parameters that get a gradient and still will not train: left out of the update, untracked, or frozen."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from gradviz.diagnose import words
from gradviz.diagnose.case import Case
from gradviz.diagnose.results import Finding, Kind, Severity, State
from gradviz.trace.model import Node
from gradviz.trace.roles import Role


def findings(case: Case) -> Iterator[Finding]:
    yield from _not_optimized(case)
    yield from _frozen(case)


def _first_use(case: Case, name: str) -> tuple[list[Node], int | None]:
    for number in case.distinct_passes:
        flow = case.flow(number)
        todo = [tensor for tensor in case.tensors_of[name] if tensor in flow.feeding]
        for tensor in todo:
            for index, _ in flow.consumers.get(tensor, ()):
                if case.trace.nodes[index].role is not Role.READ:
                    return [case.trace.nodes[index]], number
                todo += case.trace.nodes[index].outputs
    return [], None


def _not_optimized(case: Case) -> Iterator[Finding]:
    trace = case.trace
    if not trace.updates and not any(weight.untracked_by for weight in trace.weights.values()):
        return
    updated = {name for update in trace.updates for name in update.parameters}
    written = {trace.tensors[t].parameter for node in trace.nodes if node.role is Role.ASSIGN for t in node.outputs}
    trained_networks = {trace.weights[name].network for name in updated} | {None}
    saw_whole_step = bool(trace.updates) and trace.failure is None
    groups: dict[tuple[str, str | None], list[str]] = {}
    for name, parameter in case.parameters.items():
        weight = trace.weights[name]
        if parameter.state is not State.FLOWING or not (weight.trainable and weight.is_variable):
            continue
        if name in updated or name in written:
            continue
        is_handled = weight.named or any(backward.by_user and name in backward.requested for backward in trace.passes)
        if weight.untracked_by and (saw_whole_step or not is_handled):
            groups.setdefault(("untracked", weight.untracked_by), []).append(name)
        elif saw_whole_step and weight.network not in trained_networks and name not in case.requested:
            groups.setdefault(("network", weight.network), []).append(name)
        elif saw_whole_step:
            groups.setdefault(("left out", None), []).append(name)
    for (reason, owner), names in groups.items():
        yield _left_out(case, names, reason, owner)


def _left_out(case: Case, names: Sequence[str], reason: str, owner: str | None) -> Finding:
    nodes, number = _first_use(case, names[0])
    gets = f"{words.says(names, 'gets')} a gradient"
    severity, title = Severity.WARNING, f"{words.says(names, 'is')} never updated"
    if reason == "untracked":
        message = f"{gets}, but `{owner}` does not track a plain variable, so it is not among the trainable weights."
        fix = f"Create it with `{case.spell('add_weight')}`."
    elif not any(update.parameters for update in case.trace.updates):
        source = case.trace.updates[0].stack.source
        message = f"{gets}, but the update{f' at line {source.line}' if source else ''} finds none to apply."
        fix = "Take the gradient before the update, and clear it only afterwards."
    else:
        source = case.trace.updates[0].stack.source
        message = f"{gets}, but no update touches it" + (f"; the first is at line {source.line}." if source else ".")
        fix = case.phrase("optimize", "Add it to the variables that are differentiated and handed to the optimizer.")
    if reason == "network":
        severity, message = Severity.INFO, f"{message} That holds for all of `{owner}`, so it looks meant."
    return case.finding(Kind.NOT_OPTIMIZED, severity, nodes, names, title, message, fix, number=number)


def _frozen(case: Case) -> Iterator[Finding]:
    reported = {name for finding in case.found if finding.kind is Kind.NOT_RECORDED for name in finding.parameters}
    by_hand = {name for backward in case.trace.passes if backward.by_user for name in backward.requested}
    frozen = [w for w in case.trace.weights.values() if not w.trainable and w.name not in reported | by_hand]
    fix = f"To train it, unfreeze it: `{case.spell('unfreeze', 'layer')}`."
    has_nothing_else = not any(weight.trainable for weight in case.trace.weights.values())
    for is_wanted in (True, False):
        names = [weight.name for weight in frozen if (weight.named or has_nothing_else) is is_wanted]
        if names and case.trace.passes:
            nodes, number = _first_use(case, names[0])
            why = (
                "Nothing else is there to train." if has_nothing_else else "It was named in `wrt`." if is_wanted else ""
            )
            message = f"Training leaves frozen weights out ({words.plural(len(names), 'weight')} here). {why}".strip()
            severity = Severity.ERROR if is_wanted else Severity.INFO
            title = f"{words.says(names, 'is')} frozen"
            yield case.finding(Kind.NOT_RECORDED, severity, nodes, names, title, message, fix, number=number)
