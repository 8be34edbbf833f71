"""Pytrees: the names of their leaves, and which of the leaves are parameters."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from gradviz.backends.jax import internals, libraries
from gradviz.backends.jax.measure import carries_gradient, is_array

tree = jax.tree_util
Leaves = list[tuple[str, jax.Array]]  # each with its path
_FLAX_COLLECTIONS = frozenset({"batch_stats", "cache", "intermediates", "constants"})


def _is_variable(node: object) -> bool:
    variable = libraries.nnx_variable()
    return variable is not None and isinstance(node, variable)


def _is_of_nnx(node: object) -> bool:
    return _is_variable(node) or bool(libraries.nnx_states(node))


def _name(path: tuple[Any, ...]) -> str:
    return str(tree.keystr(path, simple=True, separator="/"))


def leaves_by_path(pytree: Any) -> Leaves:
    """List the leaves with their paths, in JAX's order. An NNX variable's array has the variable's path."""
    named = []
    for path, node in tree.tree_leaves_with_path(pytree, is_leaf=_is_of_nnx):
        if states := libraries.nnx_states(node):
            inner = (pair for state in states for pair in leaves_by_path(state))
            named += [("/".join(filter(None, [_name(path), rest])), leaf) for rest, leaf in inner]
        else:
            named += [(_name((*path, *rest[1:])), leaf) for rest, leaf in tree.tree_leaves_with_path(node)]
    return named


def parameter_leaves(pytree: Any) -> Leaves:
    """List the leaves that training would change, leaving out statistics, counters, keys and settings."""
    prefix = ""
    if hasattr(pytree, "opt_state") and hasattr(pytree, "params"):  # a train state
        pytree = pytree.params
    elif isinstance(pytree, Mapping) and "params" in pytree and not _FLAX_COLLECTIONS.isdisjoint(pytree):
        pytree = pytree["params"]
        prefix = "params/"
    found = []
    for path, node in tree.tree_leaves_with_path(pytree, is_leaf=_is_variable):
        if _is_variable(node):
            if isinstance(node, libraries.nnx_variable("Param")):
                found += [(prefix + _name(path), leaf) for leaf in tree.tree_leaves(node)]
        elif _is_weight(node, is_attribute=any(isinstance(key, tree.GetAttrKey) for key in path)):
            found.append((prefix + _name(path), node))
    return found


def _is_weight(leaf: jax.Array | float, is_attribute: bool) -> bool:
    """Say whether a leaf is a weight. A module's floats are settings; integers in a container count, as a mistake."""
    if isinstance(leaf, float):
        return not is_attribute
    if not (is_array(leaf) or isinstance(leaf, np.ndarray | np.generic)):
        return False
    return carries_gradient(leaf) or (not is_attribute and leaf.dtype.kind == "i")


def replace_leaves(pytree: Any, replace: Callable[[Any], Any]) -> Any:
    """Map over the leaves, keeping the object if none changes. NNX objects share variables, so they are kept."""
    leaves, structure = tree.tree_flatten(pytree, is_leaf=_is_variable)
    if any(map(_is_variable, leaves)):
        return pytree
    new = [replace(leaf) for leaf in leaves]
    return pytree if all(a is b for a, b in zip(leaves, new, strict=True)) else tree.tree_unflatten(structure, new)


def source_leaves(function: Any, primals: Sequence[Any], names: Mapping[str, object]) -> Iterator[tuple[str, str, Any]]:
    """Yield each leaf that a function is differentiated by, as its pytree's name, its path and itself."""
    for position, primal in enumerate(primals):
        whole = next((name for name, value in names.items() if value is primal and name.isidentifier()), None)
        whole = whole or first_parameter_name(function, position)
        for path, leaf in leaves_by_path(primal):
            if path and len(primals) > 1:
                yield whole, f"{whole}/{path}", leaf
            else:
                yield whole, path or whole, leaf


def first_parameter_name(function: Any, position: int = 0) -> str:
    """Find what a function calls its argument, as far as that can be told."""
    if behind := internals.behind_argnums(function):
        function, position = behind[0], behind[1][position]
    try:
        names = list(inspect.signature(function).parameters)
    except (TypeError, ValueError):
        names = []
    name = names[position] if position < len(names) else "args"
    return name if not name.endswith("args") else f"argument{position or ''}"
