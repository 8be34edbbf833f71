"""Roots, powers, logarithms, arcs and quotients at a point where they or their slopes are not finite."""

from __future__ import annotations

import ast
import math
from contextlib import suppress

from gradviz.diagnose import queries
from gradviz.diagnose.results import Kind
from gradviz.fixing.editor import Call, Uncertain, literal, only, require
from gradviz.fixing.fault import Fault, one_for_each_place, place_of
from gradviz.fixing.graph import details_of
from gradviz.fixing.site import Site, plain
from gradviz.trace.guards import Guards, guards_for
from gradviz.trace.model import Node
from gradviz.trace.patch import Patch
from gradviz.trace.roles import Role
from gradviz.trace.stats import epsilon_of

_SQUARES = frozenset({"square", "sqr", "squareddifference", "pow", "integerpow", "mseloss", "var"})
_KEEPS_ZERO_SLOPE = queries.COPIES | {Role.SUM, Role.MEAN}
_LARGEST_GUARD = 1e-3  # a larger constant is part of the formula, and a larger change of a value shows in the loss
_ROUNDING_ERRORS = 100  # in units of the last place


def guard(fault: Fault) -> Patch:
    """Keep the op's operand off the bad point. Do the same for each op that would be the next to fail."""
    site = fault.site()
    require(fault.node.role in _GUARDS)
    if fault.finding.kind is Kind.MODE_MISMATCH:
        require(fault.graph.is_at_bad_point(fault.node))
    nodes = one_for_each_place([*_next_to_fail(fault), fault.node])
    roots = {place_of(node) for node in nodes if node.role is Role.SQRT}
    for node in nodes:
        if node.role is Role.DIVIDE and place_of(fault.graph.maker(node.inputs[-1])) in roots:
            continue  # a guarded root is never zero
        # Where every element is at the bad point, a guard would only turn NaN into no gradient at all.
        dead = {
            twin for twin in fault.twins_of(node) if (given := queries.operand(fault.trace, twin)) and given.is_zero
        }
        require(not dead or fault.has_way_around(dead))
        _GUARDS[node.role](fault, site.at(node.stack.source), node, guards_for(fault.input(of=node).dtype))
    return site.draft.patch()


def _next_to_fail(fault: Fault) -> list[Node]:
    """List the other ops at a bad point that get no finding of their own: those on this line, or behind this NaN."""
    backward, line = fault.flow.backward, fault.finding.source
    found = []
    for node in fault.flow.nodes:
        if node.role in _GUARDS and node.inputs and fault.graph.is_at_bad_point(node):
            is_bad = any(queries.is_nonfinite(backward.left.get((node.index, slot))) for slot in range(2))
            is_hidden = queries.is_nonfinite(fault.flow.arrived(node))
            is_smooth = node.role is Role.POWER and (_exponent(fault, node) or 0) >= 1
            if is_bad and not is_smooth and (is_hidden or node.stack.source == line):
                found.append(node)
    return found


def _root(fault: Fault, site: Site, node: Node, guards: Guards) -> None:
    call = site.call(["sqrt", "norm", "vector_norm", "std", "reduce_std"])
    _require_only_zeros(fault, node)
    if call.name != "sqrt":
        place = place_of(node)
        tensors = (each for other in fault.trace.nodes if place_of(other) == place for each in other.inputs)
        require(not any(fault.trace.tensors[each].dtype.startswith("complex") for each in tensors))
        inner = _variance(site, call) if call.name.endswith("std") else _sum_of_squares(site, call)
        site.draft.replace(call.node, site.write("sqrt", x=f"{inner} + {guards.under_root}"))
    elif useless := _added_constant(call.sole_operand):
        require(float(guards.under_root) > float(site.code(useless)) and not _has_negatives(fault, node))
        site.draft.replace(useless, guards.under_root)
    elif _is_made_of_squares(fault, node):
        site.draft.replace(call.subject, site.fill(f"{{x}} + {guards.under_root}", x=call.subject))
    else:  # a sum would leave a slope of half a million
        site.put(call.subject, "at least", low=guards.under_root)


def _sum_of_squares(site: Site, call: Call) -> str:
    order = call.argument(1, "ord", "p")
    require(order is None or literal(order) in (2, "fro", "euclidean") or site.code(order) == "None")
    require(len(call.operands) <= 4 and set(call.keywords) <= {"ord", "p", "axis", "dim", "keepdims", "keepdim"})
    return with_reduction(site, site.write("sum of squares", x=call.subject), call, position=2)


def with_reduction(site: Site, code: str, call: Call, position: int) -> str:
    """Add a call's `axis`, which is at this position, and its `keepdims` to the code of another call."""
    given = {"axis": call.argument(position, "axis", "dim")}
    given["keepdims"] = call.argument(position + 1, "keepdims", "keepdim")
    is_keras = call.library == "keras"
    added = [f"{key if is_keras else site.word(key, key)}={site.code(value)}" for key, value in given.items() if value]
    return code[:-1] + ", " * (bool(added) and not code.endswith("()")) + ", ".join(added) + ")"


def _variance(site: Site, call: Call) -> str:
    """Write the variance with the very arguments of a deviation."""
    if not isinstance(call.node, ast.Call):
        raise Uncertain
    callee = site.fill("{x}.var", x=call.subject) if call.is_method else site.write("variance")
    return site.document.code_with(call.node, call.node.func, callee)


def deviation_of_one(fault: Fault) -> Patch:
    """Divide by n in place of n - 1, where a deviation is taken of one value."""
    site = fault.site()
    call = site.call(["std"])
    require(math.prod(fault.input().shape) == math.prod(fault.output().shape) > 0)
    require(len(call.operands) <= 2 and set(call.keywords) <= {"axis", "dim", "keepdim"})
    require(fault.has_way_around(fault.twins) and not any(hop.node.role is Role.DIVIDE for hop in fault.hops))
    later = fault.graph.after([fault.node], fault.graph.is_nonfinite)
    require(not any(user.role in (Role.DIVIDE, Role.LOG, Role.RSQRT) for user in later))
    variance = _variance(site, call)[:-1].rstrip(", ")
    variance += ", " * (not variance.endswith("(")) + site.word("uncorrected") + ")"
    return site.replaced(call.node, site.write("sqrt", x=f"{variance} + {guards_for(fault.input().dtype).under_root}"))


def _power(fault: Fault, site: Site, node: Node, guards: Guards) -> None:
    call, exponent = site.call(["pow", "power"]), _exponent(fault, node)
    require(not isinstance(literal(call.subject), int | float) and fault.input(of=node).differentiable)
    _require_only_zeros(fault, node)
    require(not fault.graph.is_nonfinite(node) or fault.graph.is_masked(node))
    require(not _has_negatives(fault, node) or (exponent is not None and exponent % 1))
    if exponent is not None and (exponent < 0 or float(guards.under_root) ** exponent <= _LARGEST_GUARD):
        site.put(call.subject, "at least", low=guards.under_root if exponent > 0 else guards.floor)
        return
    # Even the guard's power is far from zero, so the result has to be put back.
    base = site.draft.reusable(call.subject, "base")
    power = site.document.code_with(call.node, call.subject, site.write("at least", x=base, low=guards.under_root))
    is_positive = site.fill("{x} > 0", x=base)
    site.draft.replace(call.node, site.write("where", condition=is_positive, x=power, otherwise="0.0"))


def _exponent(fault: Fault, node: Node) -> float | None:
    if len(node.inputs) > 1:
        details = details_of(fault.input(1, of=node).value)
        return details.minimum if details.minimum == details.maximum else None
    for _, setting in node.attributes:
        with suppress(ValueError):
            return float(setting)
    return None


def _logarithm(fault: Fault, site: Site, node: Node, guards: Guards) -> None:
    call = site.call(["log", "log2", "log10"])
    _require_only_zeros(fault, node)
    # A determinant of zero says that the matrix is singular, which no floor mends.
    require(fault.graph.maker(node.inputs[0], past=queries.COPIES | {Role.OTHER}).role is not Role.DETERMINANT)
    site.put(call.sole_operand, "at least", low=guards.floor)


def _reciprocal_root(fault: Fault, site: Site, node: Node, guards: Guards) -> None:
    call = site.call(["rsqrt"])
    require(fault.graph.is_masked(node))
    site.put(call.sole_operand, "at least", low=guards.floor)


def _arc(fault: Fault, site: Site, node: Node, guards: Guards) -> None:
    call, given = site.call(["acos", "asin", "arccos", "arcsin"]), fault.input(of=node)
    details = details_of(given.value)
    require(queries.largest_magnitude(given.value) < 1 + _ROUNDING_ERRORS * epsilon_of(given.dtype))
    is_all_at_one = details.minimum == details.maximum
    require(not is_all_at_one or fault.has_way_around(fault.twins_of(node)))
    operand, bounds = call.sole_operand, {"low": f"-1 + {Guards().margin}", "high": f"1 - {Guards().margin}"}
    if guards.margin != Guards().margin:  # in 16 bits the nearest number below 1 is degrees away
        narrow = site.draft.reusable(operand, "cosine" if "cos" in call.name else "sine")
        inside = site.write("clip", x=site.write("widen", x=narrow), **bounds)
        wide = site.document.code_with(call.node, operand, inside)
        site.draft.replace(call.node, site.write("cast like", x=wide, like=narrow))
        return
    clip = site.read(operand)
    if clip and clip.name in ("clip", "clamp", "clip_by_value") and [*map(literal, clip.operands[1:])] == [-1, 1]:
        for bound, code in zip(clip.operands[1:], bounds.values(), strict=True):
            site.draft.replace(bound, code)
    else:
        site.put(operand, "clip", **bounds)


def _quotient(fault: Fault, site: Site, node: Node, guards: Guards) -> None:
    """Divide by 1 in place of 0, where the result is dropped, or where 0 was divided."""
    call = site.call(["divide", "div", "true_divide", "truediv"])
    require(len(call.operands) == len(node.inputs) == 2 and fault.graph.is_at_bad_point(node))
    require(not fault.graph.is_nonfinite(fault.trace.producer(node.inputs[0])) or fault.graph.is_masked(node))
    for twin in fault.twins_of(node):
        if fault.graph.is_nonfinite(twin) and not fault.graph.is_masked(twin):
            require(not details_of(fault.output(twin).value).infs)
    require(fault.graph.maker(node.inputs[1]).role is not Role.CONSTANT or fault.input(1, of=node).shape)
    divisor = call.operands[1]
    site.draft.replace(divisor, site.write("one for zero", x=site.draft.reusable(divisor, "divisor")))


def _exponential(fault: Fault, site: Site, node: Node, guards: Guards) -> None:
    call = site.call(["exp", "expm1"])
    require(fault.graph.is_masked(node))
    site.put(call.sole_operand, "at most", high=guards.largest_exponent)


def _has_negatives(fault: Fault, node: Node) -> bool:
    return bool(details_of(fault.input(of=node).value).negatives)


def _require_only_zeros(fault: Fault, node: Node) -> None:
    """A floor would hide an operand that is really negative, unless the code drops those results anyway."""
    given = fault.input(of=node)
    details = details_of(given.value)
    noise = _ROUNDING_ERRORS * epsilon_of(given.dtype) * queries.largest_magnitude(given.value)
    require(details.zeros or details.negatives)
    require(-(details.minimum or 0.0) <= noise or (fault.graph.is_nonfinite(node) and fault.graph.is_masked(node)))


def _added_constant(expression: ast.expr) -> ast.expr | None:
    """Find the `1e-12` of `x + 1e-12`."""
    if isinstance(expression, ast.BinOp) and isinstance(expression.op, ast.Add):
        value = literal(expression.right)
        if isinstance(value, float) and 0 < value <= _LARGEST_GUARD:
            return expression.right
    return None


def _is_made_of_squares(fault: Fault, node: Node) -> bool:
    maker = fault.graph.maker(only(node.inputs), past=_KEEPS_ZERO_SLOPE)
    return plain(maker.op) in _SQUARES or (maker.role is Role.MULTIPLY and len(set(maker.inputs)) < len(maker.inputs))


_GUARDS = {
    Role.SQRT: _root,
    Role.RSQRT: _reciprocal_root,
    Role.POWER: _power,
    Role.LOG: _logarithm,
    Role.ARC: _arc,
    Role.DIVIDE: _quotient,
    Role.EXP: _exponential,
}
