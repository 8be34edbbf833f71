"""Why an op gave NaN or Inf, forward or backward, and what to write instead.

The functions return a pair: the evidence, or a clause of it, and the fix.
"""

from __future__ import annotations

from gradviz.diagnose import operands, queries
from gradviz.diagnose.advice import bad_leaves, guards, labels, matrices, overflow, words
from gradviz.diagnose.advice.words import spell
from gradviz.diagnose.queries import SingularMatrix
from gradviz.trace.model import Node, Trace
from gradviz.trace.roles import LEAVES, Role
from gradviz.trace.stats import Stats

_RECEIVED = "it takes in other workers' values", "Look at the other workers' reports: one shows where it begins."
_OPS_AFTER_SOFTMAX = 3  # a cast or a gather may stand between a softmax and its logarithm


def forward(trace: Trace, node: Node, matrix: SingularMatrix | None) -> tuple[str, str]:
    """Explain a result that holds NaN or Inf though the op's inputs do not."""
    output = next(trace.tensors[t] for t in node.outputs if queries.is_nonfinite(trace.tensors[t].value))
    assert output.value is not None
    if node.role in LEAVES:
        return bad_leaves.explain(trace, node, output.value)
    result = f"In {words.op_as_typed(node)}, {words.bad_elements(output.value, 'result')}"
    if matrix is not None:
        evidence, fix = matrices.evidence_and_fix(trace, matrix)
        return f"{result}. {evidence}", fix
    cause, fix = _outside_domain(trace, node, output.value) or overflow.in_result(trace, node, output.dtype)
    return (f"{result}: {cause}." if cause else f"{result}."), fix


def backward(trace: Trace, node: Node, gradient: Stats | None, matrix: SingularMatrix | None) -> tuple[str, str]:
    """Explain a derivative that gives NaN or Inf though the op's values are finite."""
    evidence = f"The values of {words.op_as_typed(node)} are finite, but in its gradient {_bad_elements(gradient)}"
    if matrix is not None:
        cause, fix = matrices.evidence_and_fix(trace, matrix)
        return f"{evidence}. {cause}", fix
    if found := _at_singular_point(trace, node, gradient):
        cause, fix = found
        return f"{evidence}: {cause}.", fix
    if node.role is Role.EXCHANGE:
        return f"{evidence}: {_RECEIVED[0]}.", _RECEIVED[1]
    if node.role is Role.CUSTOM:
        fix = "Guard the custom rule against division by zero, overflow, and roots or logarithms of zero."
        return f"{evidence}.", fix
    if node.role is Role.SPECTRAL:
        fix = "Add a little noise to the matrix, so that its singular values or eigenvalues differ."
        return f"{evidence}: the derivative divides by differences of singular values or eigenvalues.", fix
    clause, fix = overflow.in_derivative(trace, node)
    return f"{evidence}{clause}.", fix


def in_sum(trace: Trace, node: Node, gradient: Stats | None) -> tuple[str, str]:
    """Explain finite gradients of one tensor that overflow when they are added."""
    op, count = words.op_as_typed(node), _bad_elements(gradient)
    evidence = f"The gradients of the input of {op} are finite one by one, but in their sum {count}."
    return evidence, overflow.in_derivative(trace, node)[1]


def _bad_elements(gradient: Stats | None) -> str:
    return words.bad_elements(gradient, "element") if gradient is not None else "it is not finite"


def _zeros(stats: Stats | None, what: str = "input") -> str | None:
    """Count the elements that are zero, if there are any."""
    if stats is None or stats.details is None or not stats.details.zeros:
        return None
    return words.count_of(stats, stats.details.zeros, what, "exactly 0", stats.details.first_zero)


def _negatives(stats: Stats | None) -> str | None:
    """Count the elements that are negative, if there are any."""
    if stats is None or stats.details is None or not stats.details.negatives:
        return None
    return words.count_of(stats, stats.details.negatives, "input", "negative", stats.details.first_negative)


def _follows_softmax(trace: Trace, node: Node) -> bool:
    for _ in range(_OPS_AFTER_SOFTMAX):
        if not node.inputs:
            break
        node = trace.producer(node.inputs[-1])
        if node.role is Role.SOFTMAX:
            return True
    return False


def _outside_domain(trace: Trace, node: Node, result: Stats) -> tuple[str, str] | None:
    """Explain an input for which the op is not defined, if it has one."""
    given = queries.operand(trace, node)
    negatives = _negatives(given)
    not_positive = negatives or _zeros(given)
    if (label := operands.ignored_label_behind(trace, node)) is not None:
        return f"{labels.all_ignored(label)}, so the mean divides 0 by 0", labels.KEEP_SOME
    if node.role is Role.EXCHANGE:
        return _RECEIVED
    if node.role is Role.LOG and not_positive:
        if not negatives and _follows_softmax(trace, node):
            return not_positive, f"Take the logarithm from the logits: `{spell(trace, 'log_softmax', 'logits')}`."
        return not_positive, f"{guards.positive_argument(trace, node)} For a cross-entropy, work from the logits."
    if node.role in (Role.SQRT, Role.RSQRT) and not_positive:
        if negatives and (difference := operands.rounded_difference(trace, node.inputs[0])):
            return _lost_digits(trace, difference, negatives)
        return not_positive, guards.positive_argument(trace, node)
    if node.role in (Role.DIVIDE, Role.MODULO) and (zeros := _zeros(given, "denominator")):
        if operands.is_setting(trace, node.inputs[queries.operand_slot(node)]):
            fix = "Give that setting a value above 0 where it is set, not only here: for a count, `max(b, 1)`."
            return f"{zeros}. It is a setting, which no op has computed", fix
        return zeros, guards.nonzero_denominator(trace, node)
    if node.role is Role.POWER and (found := _base_without_power(trace, node, result, least_exponent=0)):
        return f"{found}, under a fractional or negative power", guards.positive_base(trace, node)
    if node.role is Role.ARC and queries.is_singular_point(trace, node):
        return f"its inputs are {words.value_range(given)}, and must lie within ±1", guards.inside_one(trace, node)
    inputs = (trace.tensors[tensor] for tensor in node.inputs)
    indices = next((tensor.value for tensor in inputs if tensor.value and not tensor.differentiable), None)
    if node.role is Role.MOVE and given is not None and indices is not None:
        cause = f"an index is out of range: they are {words.value_range(indices)}, for shape {list(given.shape)}"
        return cause, "Keep the indices inside the axis: labels count from 0 to the number of classes minus 1."
    if given is not None and not given.size:
        fix = f"Divide a sum by a count that cannot be 0: `{spell(trace, 'safe_divide', 'total, count')}`."
        return "its input is empty", fix
    return None


def _base_without_power(trace: Trace, node: Node, bad: Stats | None, least_exponent: int) -> str | None:
    """Count the bases for which a power, or its slope, does not exist. If there are none, it has overflowed.

    A negative base gives NaN and never Inf, and a base of 0 does harm only under an exponent below the least.
    """
    base, exponent = queries.operand(trace, node), operands.plain_number(trace, node)
    is_whole = exponent is not None and exponent.is_integer()
    negatives = _negatives(base) if not is_whole and (bad is None or bad.has_nan) else None
    return negatives or (_zeros(base) if exponent is None or exponent < least_exponent else None)


def _lost_digits(trace: Trace, difference: Node, negatives: str) -> tuple[str, str]:
    """Explain the root of a difference that is below zero only by rounding. A floor would keep its wrong digits."""
    size = words.number(max(queries.largest_magnitude(trace.tensors[each].value) for each in difference.inputs))
    cause = (
        f"{negatives}. That is rounding: {words.op_name(difference)}{words.place(difference)} takes the difference "
        f"of nearly equal numbers, of size {size}"
    )
    if operands.maker_of(trace, difference.inputs[0]).role is Role.MEAN:
        return cause, f"Subtract the mean before squaring, as `{spell(trace, 'variance')}` does, over the same axes."
    floor = spell(trace, "maximum", f"x, {guards.of(trace, difference).floor}")
    return cause, f"For a distance or a variance, subtract first and then square. Or set a floor: `{floor}`."


def _at_singular_point(trace: Trace, node: Node, gradient: Stats | None) -> tuple[str, str] | None:
    """Explain an input at which the op's slope is infinite, if it has one."""
    given = queries.operand(trace, node)
    zeros = _zeros(given)
    if node.role in (Role.SQRT, Role.NORM) and zeros:
        return f"{zeros}, where the slope of a square root is infinite", guards.safe_root(trace, node)
    if node.role is Role.POWER and (found := _base_without_power(trace, node, gradient, least_exponent=1)):
        return f"{found}, where a power has no finite slope", guards.positive_base(trace, node)
    if node.role is Role.ARC and queries.is_singular_point(trace, node):
        cause = f"its inputs reach ±1 ({words.value_range(given)}), where the slope is infinite"
        return cause, guards.inside_one(trace, node)
    if node.role is Role.ANGLE and zeros:
        fix = f"Move the points off the origin: add {guards.of(trace, node).margin} to one coordinate."
        return f"{zeros}, and the origin has no angle", fix
    return None
