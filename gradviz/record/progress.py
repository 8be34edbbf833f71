"""Telling a front end how far a long check has come. A short one says nothing."""

from __future__ import annotations

import threading
from collections.abc import Callable
from time import monotonic

QUIET_SECONDS = 5.0  # from the first op, since importing a framework takes as long
# The pause between two messages grows with the check's age, since a terminal keeps every one of them.
_PAUSE_SHARE = 0.2
_LONGEST_PAUSE = 30.0


class Progress:
    """Counts what a run has done, and tells it now and then."""

    def __init__(self, tell: Callable[[str], None]) -> None:
        self._ops = self._passes = self._updates = 0
        self._passes_updated = 0  # how many had run at the last update
        self._tell = tell
        self._phase = "Running the code"
        self._thread = threading.get_ident()
        self._started: float | None = None
        self._next_time = 0.0

    def count_op(self) -> None:
        """Count an op, and tell the counts if that is due."""
        self._ops += 1
        # A notebook may show what another thread says under another cell.
        if monotonic() >= self._next_time and threading.get_ident() == self._thread:
            self._tell_if_long()

    def count_pass(self) -> None:
        self._passes += 1

    def count_update(self) -> None:
        """Count an update. One by hand is a write to each weight, so only the first after a pass counts."""
        self._updates += self._passes > self._passes_updated
        self._passes_updated = self._passes

    def begin(self, phase: str) -> None:
        """Note that the check has moved on, and tell that at once if it is a long one."""
        self._phase = phase
        self._tell_if_long()

    def _tell_if_long(self) -> None:
        now = monotonic()
        if self._started is None:
            self._started, self._next_time = now, now + QUIET_SECONDS
        if (age := now - self._started) < QUIET_SECONDS:
            return
        self._next_time = now + min(_PAUSE_SHARE * age, _LONGEST_PAUSE)
        counts = ((self._updates, "update", "s"), (self._passes, "backward pass", "es"), (self._ops, "op", "s"))
        done = ", ".join(f"{count:,} {noun}{ending * (count != 1)}" for count, noun, ending in counts if count)
        self._tell(f"{self._phase}… ({', '.join(filter(None, [done, f'{age:.0f} s']))})")
