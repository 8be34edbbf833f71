"""Adding results to a staged function in such a way that XLA compiles the rest of it as before.

XLA fuses an op differently once it has a second reader. But the result of a matrix product is written to memory in
any case. So the added results are computed anew from the last products, behind a barrier.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import Var

from gradviz.backends.jax import internals

tree = jax.tree_util
# XLA hands these to a library or runs them as loops, and computing one again would take long.
_UNFUSED = frozenset(
    {"dot_general", "ragged_dot_general", "conv_general_dilated", "scan", "while", "fft", "sort"}
    | {"cholesky", "triangular_solve", "lu", "qr", "eig", "eigh", "svd", "pure_callback", "ffi_call", "pallas_call"}
)


def with_tail_apart(function: Callable[[], tuple[Any, Any]]) -> tuple[Any, Any]:
    """Stage a function that returns a pair, so that the second half shares no fusible op with the first."""
    closed, shapes = jax.make_jaxpr(function, return_shape=True)()
    jaxpr, count = closed.jaxpr, len(tree.tree_leaves(shapes[0]))
    tail = _tail(jaxpr, jaxpr.outvars[count:])
    outputs = internals.eval_jaxpr(jaxpr.replace(outvars=[*jaxpr.outvars[:count], *tail.invars]), closed.consts)
    added = internals.eval_jaxpr(tail, [], *map(jax.lax.optimization_barrier, outputs[count:]))
    first, second = tree.tree_unflatten(tree.tree_structure(shapes), [*outputs[:count], *added])
    return first, second


def _tail(jaxpr: Any, results: list[Any]) -> Any:
    """Make the jaxpr that computes these variables from the last unfused ops before them, and from the arguments."""
    needed = dict.fromkeys(each for each in results if isinstance(each, Var))
    equations = []
    for equation in reversed(jaxpr.eqns):
        if any(each in needed for each in equation.outvars) and _may_repeat(equation):
            equations.append(equation)
            for each in equation.outvars:
                needed.pop(each, None)
            needed.update(dict.fromkeys(each for each in equation.invars if isinstance(each, Var)))
    return jaxpr.replace(constvars=[], invars=list(needed), eqns=equations[::-1], outvars=results, effects=frozenset())


def _may_repeat(equation: Any) -> bool:
    inner = (each for body in internals.bodies_of(equation) for each in internals.equations(body))
    return not equation.effects and _UNFUSED.isdisjoint(each.primitive.name for each in (equation, *inner))
