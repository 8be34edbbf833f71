"""When a watcher renews its older copy of the weights, and whether a bad step goes back to it.

To copy a large model before every step would slow the training. So one copy is kept on the host, for the rare step that
cannot be undone without it, and is renewed as often as a small share of the running time pays for.
"""

from __future__ import annotations

import math
import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import numpy as np

from gradviz.record.backend import Team

NO_ROOM = "The step's update stays, since the host has no room for a copy of the weights: load a checkpoint."
SMALL_MODEL = 2**22  # bytes; copying so few weights costs little, so a guard does it before every step
SHARE_OF_TIME = 0.01
HEAD_START = 2**26  # bytes that may be copied within the host before any time has been earned
_SHARE_OF_MEMORY = 0.5  # of what is free on the host
_STEPS_PER_VOTE = 8  # among several workers, whose clocks differ


class Renewal:
    """The schedule of one guard's older copy.

    A renewal is wanted one step ahead, so that the guard can first make sure that all which it will copy is sound.
    """

    def __init__(self) -> None:
        self.is_wanted = False  # at the start of the next step
        self.step: int | None = None  # the one at whose start the copy was made
        self._size = 0
        self._head_start = HEAD_START
        self._next_at = math.inf

    def renew(self, step: int, size: int, is_on_host: bool, copy: Callable[[], object]) -> bool:
        """Have `size` bytes copied, unless the host has no room for them. Says whether it had."""
        self.is_wanted, self.step = False, None
        if size > self._size and size - self._size > _SHARE_OF_MEMORY * _free_memory():
            self._size, self._next_at = 0, math.inf
            return False
        started = time.perf_counter()
        copy()
        self.step, self._size = step, size
        self._head_start -= size
        has_head_start = is_on_host and self._head_start >= size
        self._next_at = started + (0 if has_head_start else (time.perf_counter() - started) / SHARE_OF_TIME)
        return True

    def plan(self, step: int, team: Team | None) -> None:
        """Decide whether the step after this one begins with a renewal. Every worker must ask."""
        is_due = time.perf_counter() >= self._next_at
        if team is not None:
            is_due = step % _STEPS_PER_VOTE == 0 and bool(team.gather(np.array([is_due], np.int32)).any())
        self.is_wanted |= is_due

    def steps_back(self, step: int, is_needed: bool, team: Team | None) -> int | None:
        """Count the steps from this one back to the copy. Every worker must ask.

        None if no worker needs the copy, or if they do not all have one of the same step.
        """
        own = np.array([is_needed, -1 if self.step is None else self.step], np.int32)
        needs, steps = (own[None] if team is None else team.gather(own)).T
        if self.step is None or not needs.any() or (steps != self.step).any():
            return None
        return max(step - self.step, 0)


def _free_memory() -> float:
    """Give this worker's share of the bytes that the host, or its container, has left. Inf if it does not tell."""
    free = math.inf
    with suppress(OSError, ValueError):
        free = 1024 * _entry("/proc/meminfo", "MemAvailable:")
        free = min(
            free, int(Path("/sys/fs/cgroup/memory.max").read_text()) - _entry("/sys/fs/cgroup/memory.stat", "anon")
        )
    return free / int(os.environ.get("LOCAL_WORLD_SIZE") or 1)


def _entry(file: str, name: str) -> int:
    words = Path(file).read_text().split()
    return int(words[words.index(name) + 1])
