"""Which results of a staged function are totals of its losses, such as a mean over devices or a metric's running sum.

A total is NaN or Inf whenever one of its losses is, so testing it tests them.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.extend.core import Literal

from gradviz.backends.jax import internals
from gradviz.backends.jax.measure import carries_gradient
from gradviz.backends.jax.watching.taps import measure

_KEEPING = frozenset({"convert_element_type", "copy", "reshape", "squeeze", "broadcast_in_dim", "pvary"})
_GATHERING = frozenset({"reduce_sum", "psum", "psum_invariant", "concatenate", "stack"})
_CALLS = frozenset({"jit", "closed_call", "shard_map"})


class Total(NamedTuple):
    """A result that is a constant multiple of a sum of losses, and the argument to which that was added, if any."""

    result: int
    start: int | None

    def read(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> float:
        """Give what one call has added to it."""
        added = float(np.mean(np.asarray(outputs[self.result]).real, dtype=float))
        return added if self.start is None else added - float(np.mean(np.asarray(inputs[self.start]).real, dtype=float))


class _Sum(NamedTuple):
    """A variable that is some losses times constants, plus an argument. With neither it is a constant."""

    losses: frozenset[int] = frozenset()
    start: Any = None  # the argument's position, or inside a loop the variable that is carried


_CONSTANT = _Sum()


def totals(jaxpr: Any) -> list[Total]:
    """Find results that between them hold each loss that a tapped jaxpr measures, that of its last pass last.

    The list is empty if some loss is in no total.
    """
    follower = _Follower()
    results = follower.through(jaxpr, [_Sum(start=position) for position in range(len(jaxpr.invars))])
    holders = {loss: Total(at, each.start) for at, each in enumerate(results) if each for loss in each.losses}
    return [holders[loss] for loss in range(follower.count)] if len(holders) == follower.count else []


class _Follower:
    """Numbers the losses, and follows them. None stands for a variable that is no `_Sum`."""

    def __init__(self) -> None:
        self.count = 0

    def through(self, jaxpr: Any, arguments: Sequence[_Sum | None]) -> list[_Sum | None]:
        known: dict[Any, _Sum | None] = dict.fromkeys(jaxpr.constvars, _CONSTANT)
        known.update(zip(jaxpr.invars[::-1], arguments[::-1], strict=False))
        losses = {}
        for equation in jaxpr.eqns:
            if equation.primitive is internals.JIT and equation.params["name"] == measure.__name__:
                for variable in equation.invars:
                    losses[id(variable)], self.count = _Sum(frozenset({self.count})), self.count + 1

        def find(variable: Any) -> _Sum | None:
            return losses.get(id(variable)) or (_CONSTANT if isinstance(variable, Literal) else known.get(variable))

        for equation in jaxpr.eqns:
            results = self._of_equation(equation, list(map(find, equation.invars)))
            known.update(zip(equation.outvars, results, strict=False))
        return list(map(find, jaxpr.outvars))

    def _of_equation(self, equation: Any, operands: list[_Sum | None]) -> list[_Sum | None]:
        name, bodies = equation.primitive.name, list(internals.bodies_of(equation))
        if name in _CALLS:
            return self.through(bodies[0], operands)
        if equation.primitive is internals.SCAN:
            return self._of_scan(bodies[0], operands, *internals.scan_counts(equation.params))
        for body in bodies:  # only to count its losses, which may not get out of a branch or a `while_loop`
            self.through(body, [])
        if all(each == _CONSTANT for each in operands) and not bodies:
            return [_CONSTANT] * len(equation.outvars)
        if len(equation.outvars) != 1 or not carries_gradient(equation.outvars[0].aval):
            return []
        if name in _KEEPING:
            return operands[:1]
        is_scaling = (name in ("mul", "div") and operands[1] == _CONSTANT) or (name == "mul" and _CONSTANT in operands)
        if name == "add" or ((is_scaling or name in _GATHERING) and all(x and x.start is None for x in operands)):
            return [_added(*operands)]
        return []

    def _of_scan(self, body: Any, operands: list[_Sum | None], constants: int, carries: int) -> list[_Sum | None]:
        """A carry holds the losses of all iterations only if each adds to it. A stacked result always does."""
        carried, firsts = body.invars[constants : constants + carries], operands[constants : constants + carries]
        fixed = [each if each == _CONSTANT else None for each in operands[:constants]]
        rows = [None] * (len(operands) - constants - carries)
        results = self.through(body, [*fixed, *(_Sum(start=variable) for variable in carried), *rows])
        sums = [
            _added(first, _Sum(last.losses)) if last and last.start is variable else None
            for first, variable, last in zip(firsts, carried, results, strict=False)
        ]
        return [*sums, *(each if each and each.start is None else None for each in results[carries:])]


def _added(*parts: _Sum | None) -> _Sum | None:
    sums = [part for part in parts if part is not None]
    starts = [each.start for each in sums if each.start is not None]
    if len(sums) < len(parts) or len(starts) > 1:
        return None
    return _Sum(frozenset().union(*(each.losses for each in sums)), next(iter(starts), None))
