"""The watcher of a whole cell or script, which must make room for any check or other watcher in it."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from typing import Any, Protocol


class Overseer(Protocol):
    def paused(self) -> AbstractContextManager[None]:
        """Take down the guards for the length of the block."""

    def note_step(self) -> None:
        """Count a step of any watcher."""

    def note_bad_step(self, bad_step: Any) -> None:
        """Keep the `BadStep` of any watcher, in case the code catches it."""


OVERSEER: ContextVar[Overseer | None] = ContextVar("overseer", default=None)


def unwatched() -> AbstractContextManager[None]:
    """Give a context in which the program's watcher, if there is one, is paused."""
    overseer = OVERSEER.get()
    return nullcontext() if overseer is None else overseer.paused()
