"""Converting between the values that code under `vmap` sees and the plain arrays that the log holds."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from gradviz.backends.jax import internals
from gradviz.backends.jax.arrays import read
from gradviz.backends.jax.measure import has_numbers


def unbatched(leaf: Any, levels: Sequence[Any]) -> Any:
    """Give the array behind a batched value, with its axes as they lie."""
    for level in levels:
        if internals.is_vmap(level):
            leaf, _ = internals.unwrap(level, leaf)
    return leaf


def is_mapped_by_all(leaves: Sequence[Any], levels: Sequence[Any]) -> bool:
    """Whether each vmap maps one of the leaves, at least."""
    for level in levels:
        pairs = [internals.unwrap(level, leaf) for leaf in leaves]
        if all(axis is None for _, axis in pairs):
            return False
        leaves = [leaf for leaf, _ in pairs]
    return True


def unmapped_if_uniform(leaf: Any, levels: Sequence[Any]) -> Any:
    """Give one example's value if all have the same.

    Observing a pass maps its parameters, and so a result of those alone, for which the code may say `out_axes=None`.
    """
    if not isinstance(leaf, internals.Tracer) or not has_numbers(leaf) or not is_mapped_by_all([leaf], levels):
        return leaf
    rows = lowered(leaf, levels)
    with internals.under_parent_of(levels[-1]):
        first = rows[(0,) * len(levels)] if rows.size else None
    with internals.unrecorded():
        is_uniform = first is not None and read(jnp.array_equal(rows, jnp.broadcast_to(first, rows.shape), True))
    return first if is_uniform else leaf


def rebatched(leaf: Any, array: jax.Array, levels: Sequence[Any]) -> Any:
    """Batch `array` along the axes that `leaf` is batched along."""
    axes = []
    for level in levels:
        leaf, axis = internals.unwrap(level, leaf)
        axes.append((level, axis))
    for level, axis in reversed(axes):
        array = internals.mapped_along(level, array, axis)
    return array


def lowered(leaf: Any, levels: Sequence[Any]) -> Any:
    """Give the plain array behind a batched value, with one leading axis for each vmap."""
    for level in levels:
        leaf = internals.unwrap_to_front(level, leaf)
    return leaf


def lifted(array: jax.Array, levels: Sequence[Any]) -> Any:
    """Batch an array along its leading axes. This is the reverse of `lowered`."""
    for level in reversed(levels):
        array = internals.mapped_along(level, array, 0)
    return array
