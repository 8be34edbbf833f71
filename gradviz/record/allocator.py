"""What a backend tells the core about its framework's memory, and the same for Python's own."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable
from dataclasses import dataclass

# "Tried to allocate 2.00 GiB", "allocating 4096 bytes", "alloc memory of 4096 size"
_REQUEST = re.compile(r"alloc(?:ate|ating| memory of) (\d+(?:\.\d*)?) ?(?:([KMGTPE])i?B?\b|bytes|B\b|size)")
_PREFIXES = "KMGTPE"


def size_named_in(exception: str) -> int | None:
    """Read how many bytes were asked for, from a message that gives a number and a unit."""
    if (found := _REQUEST.search(exception)) is None:
        return None
    number, prefix = found.groups()
    return int(float(number) * (1024 ** (_PREFIXES.index(prefix) + 1) if prefix else 1))


@dataclass(frozen=True, slots=True)
class Allocator:
    """A framework's allocator. Exceptions are given as "Type: message", since a compiler may keep no more of one."""

    refusal: str  # a pattern that is found in each exception which means that memory has run out
    device_peak: Callable[[], int] = lambda: 0  # the most bytes in use on an accelerator so far; 0 without one
    requested: Callable[[str], int | None] = size_named_in

    def has_refused(self, exception: str) -> bool:
        """Say whether this exception means that memory has run out."""
        return re.search(self.refusal, exception) is not None


# A framework may quote the exception of a callback inside its own.
PYTHON_ALLOCATOR = Allocator(r"^\w*MemoryError\b|\bMemoryError[:(]|\bUnable to allocate \d|\bstd::bad_alloc\b")


def process_peak() -> int:
    """The most resident memory that this process has had, in bytes. 0 where the system does not say."""
    if sys.platform == "win32":
        return 0
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
