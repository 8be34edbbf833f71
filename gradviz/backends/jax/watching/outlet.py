"""Getting the few values that a guard reads out of compiled code: as extra results, or else by a callback."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from weakref import WeakSet

import jax
import jax.numpy as jnp

from gradviz.backends.jax import internals
from gradviz.backends.jax.watching.labels import Label, Origin

Sent = tuple[Label, Any]  # the array has one leading axis for each vmap that it came through


class Outlet:
    def __init__(self) -> None:
        self._arrived: list[Sent] = []
        self._origins: list[Origin] = []
        self._collectors = [(internals.EVAL_TRACE, self._arrived, self._origins)]
        self._has_callbacks = False
        self._is_calling_back = False
        self._callbacks: WeakSet[Any] = WeakSet()

    def send(self, label: Label, array: jax.Array) -> None:
        bottom, sent, _ = self._collectors[-1]
        levels = internals.eager_levels(bottom)
        if levels is not None:
            sent.append((label, below(array, levels)))
            return
        # The results of a loop, a branch or a shard are not ours to add to.
        self._has_callbacks = self._is_calling_back = True
        try:
            jax.debug.callback(partial(self._arrive, label), jax.lax.stop_gradient(array))
        finally:
            self._is_calling_back = False

    def owns(self, callback: object) -> bool:
        """Say whether a callback that JAX is staging, for the first time or once more, is the outlet's own."""
        if self._is_calling_back:
            self._callbacks.add(callback)
        return callback in self._callbacks

    def note(self, origin: Origin) -> None:
        """Tell the function that is being traced, or else the guard, of a pass."""
        self._collectors[-1][2].append(origin)

    @contextmanager
    def collecting(self) -> Iterator[tuple[list[Sent], list[Origin]]]:
        """Collect what a function that is being traced must return beside its own result."""
        sent: list[Sent] = []
        origins: list[Origin] = []
        self._collectors.append((internals.current_trace(), sent, origins))
        try:
            yield sent, origins
        finally:
            self._collectors.pop()

    def take(self) -> tuple[list[Sent], list[Origin]]:
        """Give what has arrived since the last call."""
        if self._has_callbacks:
            jax.effects_barrier()
        count = len(self._arrived)
        taken, self._arrived[:count] = self._arrived[:count], []
        origins, self._origins[:] = self._origins[:], []
        return taken, origins

    def _arrive(self, label: Label, array: jax.Array) -> None:
        self._arrived.append((label, array))


def below(array: jax.Array, levels: list[Any]) -> Any:
    """Take an array out of these transformations. Each vmap adds a leading axis."""
    for level in levels:
        array, axis = internals.unwrap(level, array)
        if axis:
            with internals.under_parent_of(level):
                array = jnp.moveaxis(array, axis, 0)
    return array
