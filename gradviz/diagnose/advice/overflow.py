"""What to say about a result or a derivative that is too large for its dtype."""

from __future__ import annotations

from gradviz.diagnose import operands, queries
from gradviz.diagnose.advice import guards, words
from gradviz.diagnose.advice.words import spell
from gradviz.diagnose.flow import Flow
from gradviz.trace.model import BackwardPass, Node, Trace
from gradviz.trace.roles import Role

_LARGEST = {"float16": "65,504", "bfloat16": "3e38", "float32": "3e38", "float64": "2e308"}
_FUSED = frozenset({Role.OTHER, Role.NORM, Role.SOFTMAX, Role.DETERMINANT})
_HAS_OWN_DOMAIN = frozenset({Role.HOST_CALL, Role.CUSTOM, Role.RANDOM, Role.SPECTRAL})
_FAR_FROM_OVERFLOW = 1e6  # a fused op that fails on an input of smaller norm has left its domain


def in_result(trace: Trace, node: Node, dtype: str) -> tuple[str, str]:
    """Explain an overflow, or the failure of an op whose domain gradviz does not know."""
    floats = [trace.tensors[tensor] for tensor in node.inputs[:2] if trace.tensors[tensor].differentiable]
    spans = " and ".join(filter(None, (words.value_range(tensor.value) for tensor in floats)))
    cause = f"its inputs are finite ({spans})" if spans else ""
    given = queries.operand(trace, node)
    left_domain = node.role in _FUSED and dtype != "float16" and given is not None and given.norm < _FAR_FROM_OVERFLOW
    if left_domain or node.role in _HAS_OWN_DOMAIN:
        fix = "Keep the inputs inside the range that it is defined for."
        return words.phrase(trace, f"nonfinite {node.op}", cause), words.phrase(trace, f"keep finite {node.op}", fix)
    if node.role is Role.CHOLESKY:
        fix = f"Build it from a factor: `m = a @ a.T`, then `m + 1e-3 * {spell(trace, 'identity_matrix', 'n')}`."
        return "the matrix is not positive definite", fix
    if cause and dtype in _LARGEST:
        cause += f", and {dtype} ends at {_LARGEST[dtype]}"
    if node.role is Role.EXP:
        softmax, cap = spell(trace, "softmax"), spell(trace, "minimum", f"x, {guards.of(trace, node).largest_exponent}")
        return cause, f"If the results are divided by their sum, use `{softmax}`. Otherwise cap the input: `{cap}`."
    if dtype == "float16":
        is_mask = node.role in (Role.CAST, Role.ADD, Role.SUBTRACT)
        for_masks = f"; for a mask, use {guards.of(trace, node).mask} and not -1e9" if is_mask else ""
        return cause, f"Compute this part in float32 (`{spell(trace, 'to_float32')}`){for_masks}."
    return cause, _keep_small(trace, node)


def _keep_small(trace: Trace, node: Node) -> str:
    """Say what to scale down, going by where the large values come from."""
    source = operands.source_of_size(trace, node)
    weights = Flow(trace, BackwardPass((), None)).parameters_behind(source.outputs)
    name = words.op_name(source) if source.inputs or source.label else "a value that enters"
    if not weights:
        return (
            f"Keep the values small. They come from {name}{words.place(source)}, and no weight has a part in them: "
            "scale that data to about 1, targets included."
        )
    if source.role is Role.PARAMETER:
        return f"Keep the values small. They come from {name}: start it smaller, or lower the learning rate."
    return "Keep the values small: standardise the inputs, and use smaller initial weights or a lower learning rate."


def in_derivative(trace: Trace, node: Node) -> tuple[str, str]:
    """A clause to end the evidence with, and the fix."""
    if any(trace.tensors[tensor].dtype == "float16" for tensor in node.inputs):
        fix = f"Compute this part in float32 (`{spell(trace, 'to_float32')}`), or scale the loss down."
        return f": float16 ends at {_LARGEST['float16']}", fix
    span = words.value_range(queries.operand(trace, node))
    fix = "Keep the values small, and denominators away from 0: the derivative is too large for the dtype."
    return f" (its inputs are {span})" if span else "", fix
