"""Which results of a staged function are new versions of its arguments: the argument, plus or minus something."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from gradviz.backends.jax import internals

_SUMS = frozenset({"add", "sub"})
# These hand on an operand's elements, or some of them.
_KEEPING = frozenset(
    {"convert_element_type", "copy", "reshape", "squeeze", "broadcast_in_dim", "select_n", "max", "min", "clamp"}
    | {"sharding_constraint", "reshard", "device_put", "pvary"}
)


class _Version(NamedTuple):
    argument: int
    has_moved: bool = False
    is_scaled: bool = False  # as by weight decay. It counts only as the left side of a difference.


_Versions = frozenset[_Version]
_NONE: _Versions = frozenset()
Pair = tuple[int, int]  # the position of an argument, and that of a result of its shape


def successors(jaxpr: Any, may_decay: bool = False) -> list[Pair]:
    """Pair each argument with the results that are new versions of it. A moving average needs `may_decay`."""
    results = _through(jaxpr, [frozenset({_Version(position)}) for position in range(len(jaxpr.invars))])
    return [
        (version.argument, position)
        for position, versions in enumerate(results)
        for version in sorted(versions)
        if version.has_moved and (may_decay or not version.is_scaled)
        if _shape(jaxpr.invars[version.argument]) == _shape(jaxpr.outvars[position])
    ]


def optimizer_state(jaxpr: Any, updates: Sequence[Pair]) -> list[Pair]:
    """Find the sums and moving averages that have a weight's shape, and from which the new weights are computed."""
    weights, new_weights = ({pair[side] for pair in updates} for side in range(2))
    shapes = {_shape(jaxpr.invars[position]) for position in weights}
    is_read = internals.arguments_behind(jaxpr, new_weights)
    pairs = [(old, new) for old, new in successors(jaxpr, may_decay=True) if old not in weights]
    return [(old, new) for old, new in pairs if is_read[old] and _shape(jaxpr.invars[old]) in shapes]


def _through(jaxpr: Any, arguments: Sequence[_Versions]) -> list[_Versions]:
    """Follow the versions in a jaxpr's arguments to its results."""
    known = {id(variable): each for variable, each in zip(jaxpr.invars[::-1], arguments[::-1], strict=False)}
    for equation in jaxpr.eqns:
        operands = [known.get(id(variable), _NONE) for variable in equation.invars]
        if any(operands):
            known.update(zip(map(id, equation.outvars), _of_equation(equation, operands), strict=False))
    return [known.get(id(variable), _NONE) for variable in jaxpr.outvars]


def _of_equation(equation: Any, operands: list[_Versions]) -> list[_Versions]:
    """Give the versions in an equation's results."""
    name = equation.primitive.name
    # The arguments of a call's, a branch's or a loop's body are the last of the equation's.
    if bodies := [body for body in internals.bodies_of(equation) if len(body.outvars) == len(equation.outvars)]:
        return [_NONE.union(*each) for each in zip(*(_through(body, operands) for body in bodies), strict=True)]
    if name not in _SUMS and name not in _KEEPING and name != "mul":
        return []
    size = getattr(equation.outvars[0].aval, "size", None)
    whole = [each if v.aval.size == size else _NONE for v, each in zip(equation.invars, operands, strict=True)]
    if name in _KEEPING:
        return whole if len(equation.outvars) > 1 else [_NONE.union(*whole)]
    if name == "mul":
        has_scalar = any(not variable.aval.shape for variable in equation.invars)
        return [frozenset(each._replace(is_scaled=True) for each in _NONE.union(*whole) if has_scalar)]
    left, right = whole
    if name == "add":
        return [frozenset(each._replace(has_moved=True) for each in left | right)]
    # A difference of two versions is the move, and no weight.
    moved = {each.argument for each in left} - {each.argument for each in right if not each.is_scaled}
    return [frozenset(_Version(argument, has_moved=True) for argument in moved)]


def _shape(variable: Any) -> object:
    return getattr(variable.aval, "shape", None)
