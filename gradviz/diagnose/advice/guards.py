"""How to keep an op away from its singular point, with a constant that has an effect in the op's dtype."""

from __future__ import annotations

import ast

from gradviz.diagnose import operands, queries
from gradviz.diagnose.advice import words
from gradviz.diagnose.advice.words import spell
from gradviz.trace.guards import Guards, guards_for
from gradviz.trace.model import Node, Trace
from gradviz.trace.roles import Purpose, Role
from gradviz.trace.source import expression

_AXIS_WORDS = frozenset({"axis", "dim", "keepdims", "keepdim"})
_TENSOR_WORDS = frozenset({"x", "a", "input", "input_tensor"})
_FUNCTIONS = {
    Role.LOG: (".log",),
    Role.SQRT: (".sqrt",),
    Role.RSQRT: (".rsqrt",),
    Role.ARC: (".acos", ".asin", ".arccos", ".arcsin"),
}
_LONGEST_OPERAND = 60


def of(trace: Trace, node: Node) -> Guards:
    """The constants for the dtype in which the op computes."""
    return guards_for(trace.tensors[node.outputs[0]].dtype)


def floor(trace: Trace, node: Node, operand: str = "x") -> str:
    return spell(trace, "maximum", f"{operand}, {of(trace, node).floor}")


def positive_argument(trace: Trace, node: Node) -> str:
    code = spell(trace, node.role.value, floor(trace, node, _operand(trace, node)))
    return _instead_of_present(trace, node, code) or f"Keep the argument positive: `{code}`."


def positive_base(trace: Trace, node: Node) -> str:
    code = f"{floor(trace, node)} ** p"
    return _instead_of_present(trace, node, code) or f"Keep the base positive: `{code}`."


def nonzero_denominator(trace: Trace, node: Node) -> str:
    code = f"a / (b + {of(trace, node).floor})"
    usual = f"Use `{spell(trace, 'safe_divide', 'a, b')}`, or add a small constant to the denominator: `{code}`."
    return _instead_of_present(trace, node, code) or usual


def inside_one(trace: Trace, node: Node) -> str:
    margin = of(trace, node).margin
    code = spell(trace, "clip", f"{_operand(trace, node)}, -1 + {margin}, 1 - {margin}")
    return _instead_of_present(trace, node, code) or f"Stay strictly inside the range: `{code}`."


def safe_root(trace: Trace, node: Node) -> str:
    """Say how to put a constant under a root. One inside a library's function has to be written out first."""

    def root(of_what: str) -> str:
        return spell(trace, "sqrt", f"{of_what} + {of(trace, node).under_root}")

    if queries.serves(trace, node, Purpose.DEVIATION):
        arguments, remark = _own_arguments(trace, node, is_norm=False)
        return f"Write the deviation as `{root(spell(trace, 'variance', 'x' + arguments))}`{remark}."
    if node.role is Role.NORM or queries.serves(trace, node, Purpose.LENGTH):
        arguments, remark = _own_arguments(trace, node, is_norm=True)
        return f"Write the norm as `{root(spell(trace, 'sum', 'x * x' + arguments))}`{remark}."
    code = root(_operand(trace, node))
    return _instead_of_present(trace, node, code) or f"Add a small constant under the root: `{code}`."


def _operand(trace: Trace, node: Node) -> str:
    """The op's operand as the user typed it, so that the advice can be pasted. "x" where that is not certain.

    An operand that has a guard already stays "x" too, since the advice replaces that guard.
    """
    call = _call_as_typed(node, _FUNCTIONS.get(node.role, ()))
    if call is None or call.keywords or len(call.args) > 1 or operands.guard_before(trace, node.inputs[0]):
        return "x"
    operand = call.args[0] if call.args else getattr(call.func, "value", None)  # as in `pixels.log()`
    if not isinstance(operand, ast.Name | ast.Attribute | ast.Subscript | ast.Call | ast.BinOp | ast.UnaryOp):
        return "x"
    code = ast.unparse(operand)
    return code if len(code) <= _LONGEST_OPERAND and "`" not in code else "x"


def _instead_of_present(trace: Trace, node: Node, code: str) -> str | None:
    """If the code has a guard already, say why that fails, so that it is not told to do what it does."""
    given = node.inputs[queries.operand_slot(node)]
    guard, value = operands.guard_before(trace, given), trace.tensors[given].value
    if guard is None or value is None or value.details is None:
        return None
    dtype, is_arc = trace.tensors[given].dtype, node.role is Role.ARC
    is_beyond = queries.largest_magnitude(value) > 1 if is_arc else value.details.negatives > 0
    if is_beyond:
        return None  # that op is no guard against these values
    if guard.role is Role.ADD:
        return f"The constant that is added{words.place(guard)} is lost in {dtype}. In its place write `{code}`."
    point = "±1" if is_arc else "0"
    return f"The bound{words.place(guard)} still lets {point} through in {dtype}. In its place write `{code}`."


def _own_arguments(trace: Trace, node: Node, is_norm: bool) -> tuple[str, str]:
    """The axes that the user gave a norm or a deviation, as ", axis=1"; or else a remark that they must be kept."""
    call = _call_as_typed(node, "norm" if is_norm else "std")
    if call is None:
        is_whole = not trace.tensors[node.outputs[0]].shape
        return "", "" if is_whole else ", over the same axes as now"
    # As a method, `x.std(1)`, the call does not list its tensor.
    is_method = not call.args or isinstance(call.args[0], ast.Constant | ast.UnaryOp | ast.Tuple)
    positional = call.args if is_method else call.args[1:]
    if is_norm:
        positional = positional[1:]  # the first is its order
        keywords = [each for each in call.keywords if each.arg in _AXIS_WORDS]
    else:  # a variance takes all that a deviation does
        keywords = [each for each in call.keywords if each.arg not in _TENSOR_WORDS]
    return "".join(f", {ast.unparse(each)}" for each in (*positional, *keywords)), ""


def _call_as_typed(node: Node, function: str | tuple[str, ...]) -> ast.Call | None:
    """The running expression, if it is a call of a function whose name ends so."""
    source = node.stack.source
    try:
        typed = ast.parse(expression(source), mode="eval").body if source is not None else None
    except (SyntaxError, ValueError):  # a part of a longer statement
        return None
    return typed if isinstance(typed, ast.Call) and ast.unparse(typed.func).endswith(function) else None
