"""The objects in reach through which code can change a file without opening it."""

from __future__ import annotations

from io import IOBase
from mmap import mmap
from typing import Any

import numpy as np

from gradviz.record.rehearsal.objects.reach import Reached


class Handles:
    """Collects them during the walk, for the hold on files."""

    def __init__(self) -> None:
        self.files: list[IOBase] = []
        self.maps: set[mmap] = set()
        self.connections: list[Any] = []

    def note(self, found: Reached) -> None:
        if issubclass(type(found.thing), IOBase):
            self.files.append(found.thing)
        elif "sqlite3.Connection" in found.kind.names:
            self.connections.append(found.thing)
        elif (memory := map_under(found.thing)) is not None:
            self.maps.add(memory)


def map_under(thing: Any) -> mmap | None:
    """Find the memory map that an object is, or that an array is a view of."""
    while issubclass(type(thing), np.ndarray):
        thing = thing.base
    if type(thing) is memoryview:
        try:
            return map_under(thing.obj)
        except ValueError:  # released
            return None
    return thing if issubclass(type(thing), mmap) else None
