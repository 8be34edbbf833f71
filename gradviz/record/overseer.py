"""The watcher of a whole cell or script, which must make room for any check or other watcher in it."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass


@dataclass(slots=True)
class Overseer:
    """What the watchers in a program share with the one around it."""

    paused: Callable[[], AbstractContextManager[None]]  # takes down that one's guards for the length of a block
    steps: int = 0  # of all watchers
    skipped: int = 0  # iterations and calls that took no gradient
    first_bad_step: Exception | None = None  # kept in case the code catches it


OVERSEER: ContextVar[Overseer | None] = ContextVar("overseer", default=None)


def unwatched() -> AbstractContextManager[None]:
    """Give a context in which the program's watcher, if there is one, is paused."""
    overseer = OVERSEER.get()
    return nullcontext() if overseer is None else overseer.paused()
