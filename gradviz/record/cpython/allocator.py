"""Giving freed memory back to the system.

glibc keeps it for the thread that freed it, in holes that small objects pin apart. A run that frees large tensors among
such objects would grow by half again, although it holds no more.
"""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Callable
from functools import cache

_GROWTH = 2**15  # kilobytes by which the process's peak may grow between two trims


class Trimmer:
    """Trims while the process's peak is growing. Once it stays level, pages that are given up would only come back."""

    def __init__(self) -> None:
        self._peak = 0

    def trim(self) -> None:
        if (trim := _malloc_trim()) is not None:
            trim(0)

    def trim_if_growing(self) -> None:
        if _malloc_trim() is None:
            return
        import resource  # which Windows lacks

        if (peak := resource.getrusage(resource.RUSAGE_SELF).ru_maxrss) > self._peak + _GROWTH:
            self._peak = peak
            self.trim()


@cache
def _malloc_trim() -> Callable[[int], int] | None:
    return getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None
