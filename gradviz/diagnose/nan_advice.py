"""Why an op gave NaN or Inf, forward or backward, and what to write instead."""

from __future__ import annotations

from gradviz.diagnose import words
from gradviz.diagnose.case import Case
from gradviz.diagnose.matrices import singular_matrix_behind
from gradviz.trace.model import Node, Trace
from gradviz.trace.roles import LEAVES, Role
from gradviz.trace.stats import Stats

_LARGEST = {"float16": "65,504", "bfloat16": "3e38", "float32": "3e38", "float64": "2e308"}
_SINGULAR_AT_ZERO = frozenset({Role.SQRT, Role.RSQRT, Role.LOG, Role.POWER, Role.NORM, Role.ANGLE, Role.DIVIDE})
_LOOK_BACK = 3
_FAR_FROM_OVERFLOW = 1e6


def _operand(trace: Trace, node: Node) -> Stats | None:
    """The input that can be outside the op's domain."""
    is_second = len(node.inputs) > 1 and node.role in (Role.DIVIDE, Role.LOG, Role.MODULO)
    return trace.tensors[node.inputs[is_second]].value if node.inputs else None


def _zeros(stats: Stats | None, what: str = "input") -> str | None:
    details = stats.details if stats else None
    if stats is None or details is None or not details.zeros:
        return None
    return words.count_of(stats, details.zeros, what, "exactly 0", details.first_zero)


def _negatives(stats: Stats | None) -> str | None:
    details = stats.details if stats else None
    if stats is None or details is None or not details.negatives:
        return None
    return words.count_of(stats, details.negatives, "input", "negative", details.first_negative)


def _reaches_one(stats: Stats | None) -> bool:
    details = stats.details if stats else None
    return details is not None and max(abs(details.minimum or 0.0), abs(details.maximum or 0.0)) >= 1


def is_singular_point(trace: Trace, node: Node) -> bool:
    """Whether some input is where the op's derivative is infinite."""
    operand = _operand(trace, node)
    return (node.role in _SINGULAR_AT_ZERO and _zeros(operand) is not None) or (
        node.role is Role.ARC and _reaches_one(operand)
    )


def _made_by(trace: Trace, node: Node, role: Role) -> bool:
    for _ in range(_LOOK_BACK):
        node = trace.producer(node.inputs[-1]) if node.inputs else node
        if node.role is role:
            return True
    return False


def explain_forward(case: Case, node: Node) -> tuple[str, str]:
    trace = case.trace
    output = next(t for t in map(trace.tensors.__getitem__, node.outputs) if t.value and not t.value.is_finite)
    assert output.value is not None
    if node.role in LEAVES:
        return _bad_leaf(case, node, output.value)
    result = f"In {words.op_as_typed(node)}, {words.bad_elements(output.value, 'result')}"
    if matrix := singular_matrix_behind(case, node):
        return f"{result}. {matrix[0]}", matrix[1]
    operand = _operand(trace, node)
    cause, fix = _outside_domain(case, node, operand) or _too_large(case, node, output.dtype, operand)
    return f"{result}{f': {cause}' if cause else ''}.", fix


def _outside_domain(case: Case, node: Node, operand: Stats | None) -> tuple[str, str] | None:
    spell = case.spell
    zeros, negatives = _zeros(operand), _negatives(operand)
    floor = spell("maximum", "x, 1e-7")
    if node.role is Role.LOG and (found := negatives or zeros):
        if not negatives and _made_by(case.trace, node, Role.SOFTMAX):
            return found, f"Take the logarithm from the logits: `{spell('log_softmax', 'logits')}`."
        return found, f"Keep the argument positive: `{spell('log', floor)}`. For a cross-entropy, work from the logits."
    if node.role in (Role.SQRT, Role.RSQRT) and (found := negatives or zeros):
        return found, f"Keep the argument positive: `{spell(node.role.value, floor)}`."
    if node.role in (Role.DIVIDE, Role.MODULO) and (found := _zeros(operand, "denominator")):
        return found, f"Use `{spell('safe_divide', 'a, b')}`, or add a small constant to the denominator."
    if node.role is Role.POWER and (found := negatives or zeros):
        return f"{found}, under a fractional or negative power", f"Keep the base positive: `{floor} ** p`."
    if node.role is Role.ARC and _reaches_one(operand):
        return f"its inputs are {words.value_range(operand)}, and must lie within ±1", _clip_inside_one(case)
    inputs = map(case.trace.tensors.__getitem__, node.inputs)
    indices = next((tensor.value for tensor in inputs if tensor.value and not tensor.differentiable), None)
    if node.role is Role.MOVE and operand is not None and indices is not None:
        return (
            f"an index is out of range: they are {words.value_range(indices)}, for shape {list(operand.shape)}",
            "Keep the indices inside the axis: labels count from 0 to the number of classes minus 1.",
        )
    if operand is not None and not operand.size:
        return (
            "its input is empty",
            f"Divide a sum by a count that cannot be 0: `{spell('safe_divide', 'total, count')}`.",
        )
    return None


def _clip_inside_one(case: Case) -> str:
    return f"Stay strictly inside the range: `{case.spell('clip', 'x, -1 + 1e-6, 1 - 1e-6')}`."


def _too_large(case: Case, node: Node, dtype: str, operand: Stats | None) -> tuple[str, str]:
    spans = (
        words.value_range(case.trace.tensors[t].value) for t in node.inputs[:2] if case.trace.tensors[t].differentiable
    )
    inputs = " and ".join(filter(None, spans))
    cause = f"its inputs are finite ({inputs})" if inputs else ""
    # A fused op that fails on small inputs has left its domain. The backend may know how: "cause.\nfix".
    is_fused = node.role in (Role.OTHER, Role.NORM, Role.SOFTMAX, Role.DETERMINANT) and dtype != "float16"
    is_small = is_fused and operand is not None and operand.norm < _FAR_FROM_OVERFLOW
    if is_small and (known := case.phrase(f"nonfinite {node.op}", "")):
        cause, _, fix = known.partition(".\n")
        return cause, fix
    if node.role is Role.CHOLESKY:
        fix = f"Build it from a factor: `m = a @ a.T + 1e-3 * {case.spell('identity_matrix', 'n')}`."
        return "the matrix is not positive definite", fix
    if is_small or node.role in (Role.HOST_CALL, Role.CUSTOM, Role.RANDOM, Role.SPECTRAL):
        return cause, "Keep the inputs inside the range that it is defined for."
    cause += f", and {dtype} ends at {_LARGEST[dtype]}" if cause and dtype in _LARGEST else ""
    if dtype == "float16":
        for_masks = "; for a mask, use -1e4 and not -1e9" if node.role in (Role.CAST, Role.ADD, Role.SUBTRACT) else ""
        return cause, f"Compute this part in float32 (`{case.spell('to_float32')}`){for_masks}."
    if node.role is Role.EXP:
        return (
            cause,
            f"Subtract the largest input first, as `{case.spell('softmax')}` does, or cap it: "
            f"`{case.spell('minimum', 'x, 80.0')}`.",
        )
    return (
        cause,
        "Keep the values small: standardise the inputs, and use smaller initial weights or a lower learning rate.",
    )


def _bad_leaf(case: Case, node: Node, value: Stats) -> tuple[str, str]:
    count = words.bad_elements(value, "element")
    name = words.op_name(node) if node.label else "an input"
    if node.link is not None:
        return f"In a value that came back from NumPy, {count}.", "Mend the NumPy code that computes it."
    if node.role in (Role.PARAMETER, Role.STATE):
        if any(update.stack is node.stack for update in case.trace.updates):
            fix = "Lower the learning rate."
            if case.trace.tensors[node.outputs[0]].dtype == "float16":
                fix = "Keep the weights in float32, and only the ops in float16, where an optimizer's epsilon is 0."
            return f"After this update with finite gradients, {count} in {name}.", fix
        return (
            f"{name[0].upper()}{name[1:]} is bad before any op has run: {count}.",
            "Load weights from before they went bad, or initialise them again.",
        )
    if node.role is Role.CONSTANT and not value.has_nan and value.size == 1:
        return "An infinite constant enters here.", "Use a large finite number: -1e9, or -1e4 in float16."
    cleaned = case.spell("where", f"{case.spell('is_finite')}, x, 0.0")
    return (
        f"{name[0].upper()}{name[1:]} is bad before any op has run: {count}.",
        f"Clean the data before the model sees it: `{cleaned}`.",
    )


def explain_backward(case: Case, node: Node, gradient: Stats | None, in_sum: bool = False) -> tuple[str, str]:
    trace, op = case.trace, words.op_as_typed(node)
    count = words.bad_elements(gradient, "element") if gradient is not None else "it is not finite"
    half = any(trace.tensors[tensor].dtype == "float16" for tensor in node.inputs)
    overflow_fix = (
        f"Compute this part in float32 (`{case.spell('to_float32')}`), or scale the loss down."
        if half
        else "Keep the values small, and denominators away from 0: the derivative is too large for the dtype."
    )
    if in_sum:
        return f"The gradients of the input of {op} are finite one by one, but in their sum {count}.", overflow_fix
    evidence = f"The values of {op} are finite, but in its gradient {count}"
    if matrix := singular_matrix_behind(case, node):
        return f"{evidence}. {matrix[0]}", matrix[1]
    operand = _operand(trace, node)
    if found := _at_singular_point(case, node, operand):
        return f"{evidence}: {found[0]}.", found[1]
    if node.role is Role.CUSTOM:
        return (
            f"{evidence}.",
            "Guard the custom rule against division by zero, overflow, and roots or logarithms of zero.",
        )
    if node.role is Role.SPECTRAL:
        fix = "Add a little noise to the matrix, so that its singular values or eigenvalues differ."
        return f"{evidence}: the derivative divides by differences of singular values or eigenvalues.", fix
    if half:
        return f"{evidence}: float16 ends at {_LARGEST['float16']}.", overflow_fix
    span = words.value_range(operand)
    return f"{evidence}{f' (its inputs are {span})' if span else ''}.", overflow_fix


def _at_singular_point(case: Case, node: Node, operand: Stats | None) -> tuple[str, str] | None:
    spell, zeros = case.spell, _zeros(operand)
    functions = " ".join(frame._function for frame in node.stack.library_frames)
    if node.role in (Role.SQRT, Role.NORM) and zeros:
        cause = f"{zeros}, where the slope of a square root is infinite"
        if "std" in functions:
            return cause, f"Write the deviation as `{spell('sqrt', spell('variance') + ' + 1e-12')}`."
        if "norm" in functions or node.role is Role.NORM:
            return cause, f"Write the norm as `{spell('sqrt', spell('sum', 'x * x') + ' + 1e-12')}`."
        return cause, f"Add a small constant under the root: `{spell('sqrt', 'x + 1e-12')}`."
    if node.role is Role.POWER and (found := zeros or _negatives(operand)):
        return (
            f"{found}, where a power has no finite slope",
            f"Keep the base positive: `{spell('maximum', 'x, 1e-7')} ** p`.",
        )
    if node.role is Role.ARC and _reaches_one(operand):
        return f"its inputs reach ±1 ({words.value_range(operand)}), where the slope is infinite", _clip_inside_one(
            case
        )
    if node.role is Role.ANGLE and zeros:
        return f"{zeros}, and the origin has no angle", "Move the points off the origin: add 1e-6 to one coordinate."
    return None
