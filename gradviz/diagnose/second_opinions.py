"""Where finite differences, the CPU or the compiled code disagree with the op-by-op run."""

from __future__ import annotations

from collections.abc import Iterator

from gradviz.diagnose import words
from gradviz.diagnose.case import Case, site
from gradviz.diagnose.matrices import parameters_behind, singular_matrix_behind
from gradviz.diagnose.nan_advice import is_singular_point
from gradviz.diagnose.results import Finding, Kind, Severity
from gradviz.trace.model import Comparison, Disagreement, Node
from gradviz.trace.roles import Role


def findings(case: Case) -> Iterator[Finding]:
    reported = {site(case.trace.nodes[index]) for index in case.covered}
    for found in case.trace.disagreements:
        if found.comparison is Comparison.COMPILED:
            yield _compiled(case, found)
        elif site(node := case.trace.nodes[found.nodes[0]]) not in reported:
            reported.add(site(node))
            yield (
                _derivative(case, found, node)
                if found.comparison is Comparison.FINITE_DIFFERENCES
                else _device(case, found, node)
            )


def _derivative(case: Case, found: Disagreement, node: Node) -> Finding:
    name = words.op_name(node)
    which = "" if found.slot is None else f", input {found.slot + 1}"
    message = f"{words.op_as_typed(node)}{which}: {found.evidence[0].lower()}{found.evidence[1:]}"
    title = f"The gradient of {name} is wrong"
    fix = "Write the function out in basic ops, whose rules are right here."
    if found.harmless:
        title, fix = f"{name} has a surrogate gradient", "Nothing to do if that is meant."
        message += " The function is flat or the identity, so its rule looks like a deliberate surrogate."
    elif matrix := singular_matrix_behind(case, node):
        message, fix = f"{message} {matrix[0]}", matrix[1]
    elif node.role is Role.CUSTOM:
        fix = (
            "Mend the custom rule: it must return the upstream gradient times the derivative, "
            "for each argument in order."
        )
    names = set(case.requested)
    severity = Severity.INFO if found.harmless else Severity.ERROR
    return case.finding(
        Kind.WRONG_GRADIENT,
        severity,
        [node],
        parameters_behind(case.trace, node) or names,
        title,
        message,
        found.advice or fix,
    )


def _device(case: Case, found: Disagreement, node: Node) -> Finding:
    title = f"{words.op_name(node)} gives another result on the CPU"
    message = f"{words.op_as_typed(node)} is the first op that differs. {found.evidence}"
    names = parameters_behind(case.trace, node)
    return case.finding(Kind.MODE_MISMATCH, Severity.ERROR, [node], names, title, message, "Run this op on the CPU.")


def _compiled(case: Case, found: Disagreement) -> Finding:
    trace = case.trace
    inside = [trace.nodes[index] for index in found.nodes]
    message, fix = (
        found.evidence,
        "Look for Python values that tracing froze (pass them as tensors), and for results that are thrown away.",
    )
    culprit = None
    if found.harmless:
        fix = "Nothing to do while the code runs compiled."
    elif found.exception is not None:
        culprit = inside[0] if len(inside) == 1 else None
        message += f" {words.gist(found.exception)}"
        fix = _fix_for_exception(case, found, culprit)
    elif found.nonfinite and (culprit := _most_fragile(case, inside)) is not None:
        message += (
            f" The likely cause is {words.op_as_typed(culprit)}, at a point where its slope is not finite: op by op a "
            "zero gradient hides that, and compiled 0 × Inf is NaN."
        )
        fix = f"Mask the op's input as well as its result: `safe = {case.spell('where', 'mask, x, 1.0')}`."
    elif found.nonfinite:
        fix = f"Run it uncompiled (`{case.spell('not_compiled')}`), or in float32."
    fix = found.advice or fix
    title = "The compiled code raises" if found.exception else "The compiled code gives other results"
    title = "Compiling removes a NaN or Inf" if found.harmless and found.nonfinite else title
    severity = Severity.INFO if found.harmless else Severity.ERROR
    names = found.parameters or (parameters_behind(trace, culprit) & case.parameters.keys() if culprit else ())
    source = None if culprit else found.stack.source
    return case.finding(
        Kind.MODE_MISMATCH, severity, [culprit] if culprit else [], names, title, message, fix, source=source
    )


def _fix_for_exception(case: Case, found: Disagreement, culprit: Node | None) -> str:
    if culprit is not None and culprit.role is Role.EXIT:
        return (
            "A traced tensor has no value: take it out after the compiled call returns, or use the framework's own ops."
        )
    if "XLA" in found.evidence and "XLA" in (found.exception or ""):
        return f"Move this op out of the compiled function, or compile without XLA (`{case.spell('not_compiled')}`)."
    if "gradient" in (found.exception or "").lower():
        return (
            f"A graph differentiates every branch: stop the op's result, `{case.spell('stop', 'op(x)')}`, "
            "or give it a rule."
        )
    return "Make this line traceable, or move it out of the compiled function."


def _most_fragile(case: Case, nodes: list[Node]) -> Node | None:
    """An op at the edge of its domain; first one whose result a `where` masks, since that is what hides it."""
    trace = case.trace
    masked = {tensor for node in nodes if node.role is Role.SELECT for tensor in node.inputs}
    suspects = [node for node in nodes if is_singular_point(trace, node)]
    return max(suspects, key=lambda node: not masked.isdisjoint(node.outputs), default=None)
