"""The arrays that a backward pass will need, and that no op can give again."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import jax

from gradviz.backends.jax.log_types import JaxValue
from gradviz.backends.jax.remains import as_held
from gradviz.record.keeping.keeper import Keeper
from gradviz.trace.roles import Role

Held = dict[JaxValue, jax.Array]
_MOST_IN_DOUBT = 2**28  # bytes


class Residuals:
    """Holds these arrays whatever the log lets go, so that all else in the pass can be computed again from them.

    A differentiated function needs what it reads from outside, and its own constants and stops. Other code may be a
    loss that gradviz will differentiate, or an evaluation. So its constants and stops are held too, up to a limit,
    until the code reads a number or takes a gradient itself.
    """

    def __init__(self, keeper: Keeper) -> None:
        self._keeper = keeper
        self._start: int | None = None  # where in the log the outermost differentiated function began
        self._held: Held = {}
        self._bytes_in_doubt = 0

    @contextmanager
    def collecting(self, start: int) -> Iterator[Held]:
        """Collect the residuals of a differentiated function, which last for as long as the caller keeps them."""
        if self._start is not None:
            yield self._held
            return
        self.end_doubt()
        self._start = start
        try:
            yield self._held
        finally:
            self._start = None
            self.end_doubt()

    def note_use(self, values: Sequence[JaxValue]) -> None:
        """Hold those inputs of an op that are residuals."""
        is_anchor = self._keeper.recall.is_anchor
        for value in values:
            if value in self._held:
                continue
            if self._start is not None:
                if value.step.position < self._start or is_anchor(value):
                    self._held[value] = as_held(value.live)
            elif value.step.role in (Role.CONSTANT, Role.STOP) and self._bytes_in_doubt < _MOST_IN_DOUBT:
                self._held[value] = array = as_held(value.live)
                self._bytes_in_doubt += getattr(array, "nbytes", 0)

    def end_doubt(self) -> None:
        """Stop holding arrays for a loss that the code might return."""
        if self._start is None:
            self._held, self._bytes_in_doubt = {}, 0
