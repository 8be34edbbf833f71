"""Between the values that code under `vmap` sees and the plain arrays that the log holds."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from gradviz.backends.jax import internals


def unbatched(leaf: Any, levels: Sequence[Any]) -> Any:
    for level in levels:
        leaf = level.to_batch_info(leaf)[0] if type(level) is internals.BatchTrace else leaf
    return leaf


def rebatched(leaf: Any, array: Any, levels: Sequence[Any]) -> Any:
    """`array`, batched along the axes that `leaf` is."""
    axes = []
    for level in levels:
        leaf, axis = level.to_batch_info(leaf)
        axes.append((level, axis))
    for level, axis in reversed(axes):
        array = array if axis is None else internals.BatchTracer(level, array, axis)
    return array


def lowered(leaf: Any, levels: Sequence[Any]) -> Any:
    """The plain array behind a batched value, with one leading axis for each vmap."""
    for level in levels:
        with internals.under_trace(level.parent_trace):
            leaf = internals.batch_axis_to_front(*level.to_batch_info(leaf), level.axis_data.size)
    return leaf


def lifted(array: Any, levels: Sequence[Any]) -> Any:
    for level in reversed(levels):
        array = internals.BatchTracer(level, array, 0)
    return array
