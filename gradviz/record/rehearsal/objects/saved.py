"""The state of all that the checked code can reach, as it was before the run."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from io import IOBase
from queue import LifoQueue, PriorityQueue, Queue
from typing import Any

import numpy as np

from gradviz.listing import first_few
from gradviz.record.rehearsal.objects.contents import Restore, keep
from gradviz.record.rehearsal.objects.handles import Handles, map_under
from gradviz.record.rehearsal.objects.kinds import is_unbuilt, kind_of
from gradviz.record.rehearsal.objects.large_arrays import LargeArrays
from gradviz.record.rehearsal.objects.queues import Queues
from gradviz.record.rehearsal.objects.reach import Globals, Reached, Walk
from gradviz.record.rehearsal.objects.signs import (
    is_reshuffled,
    is_users_generator,
    position_of,
    sample_of,
    sample_of_parts,
    sample_of_table,
    shows_its_position,
    some_items_of,
)
from gradviz.record.rehearsal.tapes import is_taped

# In bytes: the arrays that are copied in memory. They are a buffer, a history or weights kept in NumPy.
_SMALL_COPY = 2**11
_LARGEST_COPY = 2**22
_ALL_LARGE_COPIES = 2**25
_MOST_NAMES = 4


class SavedObjects:
    """Keeps the objects' contents when it is made, and puts them back in `restore`."""

    def __init__(self, roots: Iterable[tuple[str, object]]) -> None:
        self.handles = Handles()
        self.queues = Queues()
        self.namespaces: dict[int, dict[str, Any]] = {}  # of the user's code in reach
        self._reached: dict[int, object] = {}
        self._kept: list[tuple[Reached, list[Restore]]] = []
        self._watched: list[tuple[Reached, Callable[[], object], object]] = []  # with a sign of change, and its value
        self._reshuffled: list[str] = []
        self._large_arrays = LargeArrays()
        self._room = _ALL_LARGE_COPIES
        walk = Walk(roots)
        for found in walk:
            self._reached[id(found.thing)] = found.thing
            self.handles.note(found)
            self._keep(found)
        for found in walk.passed_over:
            self._watch(found._replace(thing=some_items_of(found.thing)), sample_of_parts)
        self._cut_short_in = walk.cut_short_in

    def __contains__(self, thing: object) -> bool:
        return id(thing) in self._reached

    def go_back_to(self, earlier: SavedObjects) -> None:
        """Make everything as it was before the earlier run, until `restore`."""
        kept = {id(found.thing) for found, _ in self._kept}
        for found, _ in earlier._kept:
            if id(found.thing) not in kept:
                self._kept.append((found._replace(builder=None), keep(found.thing, kind_of(found.thing))))
        earlier._put_back()

    def restore(self) -> list[str]:
        """Put everything back. Returns sentences on what could not be put back."""
        self._large_arrays.restore()
        changed = self._put_back()
        moved = [_place_of(found) for found in self.queues.restore()]
        for found, sign, before in self._watched:
            if not found.kind.is_iterator:
                if sign() != before:
                    changed.append(found.name)
            elif sign() != before or _may_move_unseen(found):
                moved.append(_place_of(found))
        moved += map(_quoted, self._reshuffled)
        sentences = []
        if moved:
            sentences.append(f"An iterator cannot be put back, and may have moved on: {_listed(moved)}.")
        if changed:
            sentences.append(
                f"Data that the code changed in place was not put back, in {_listed(map(_quoted, changed))}."
            )
        if self._cut_short_in is not None:
            sentences.append(f"Not all was put back: {_quoted(self._cut_short_in)} leads to too many objects.")
        return sentences

    def _put_back(self) -> list[str]:
        """Write the kept contents back. Returns the names under which an object refused them."""
        refused = []
        # Lazy building stays, and so must all that the layer or optimizer has noted of it.
        unbuilt = [pair for pair in self._kept if pair[0].builder is None or is_unbuilt(pair[0].builder)]
        for found, restores in unbuilt:
            try:
                for restore in restores:
                    restore()
            except Exception:
                refused.append(found.name)
        return refused

    def _keep(self, found: Reached) -> None:
        """Copy what an object holds. Where that cannot be done, or may not be enough, note a sign of its state."""
        thing, cls = found.thing, type(found.thing)
        if cls is Globals:
            self.namespaces[id(thing.namespace)] = thing.namespace
        if "pandas.NDFrame" in found.kind.names:
            self._watch(found, sample_of_table)
        if found.kind.is_iterator and not found.kind.is_plain:
            if not issubclass(cls, IOBase) and not is_taped(thing):
                self._watch(found, position_of)
        elif "tensorflow.DatasetV2" in found.kind.names:
            if is_reshuffled(thing):
                self._reshuffled.append(found.name)
        elif cls in (Queue, LifoQueue, PriorityQueue):
            self.queues.keep(found)
        elif issubclass(cls, np.ndarray) and not (thing.flags.writeable and thing.size):
            return
        elif not self._has_room_for(thing):
            self._watch(found, sample_of)
            # A map's file is held back. If it has none, it is memory that other processes write to.
            if issubclass(cls, np.ndarray) and map_under(thing) is None:
                self._large_arrays.keep(thing)
        elif restores := keep(thing, found.kind):
            self._kept.append((found, restores))

    def _has_room_for(self, thing: Any) -> bool:
        """Say whether it may be copied in memory. Pointers always may, since they are small beside their objects."""
        if issubclass(type(thing), np.ndarray):
            size = 0 if thing.dtype.hasobject else thing.nbytes
        else:
            size = len(thing) if issubclass(type(thing), bytearray) else 0
        if size <= _SMALL_COPY:
            return True
        if size > min(_LARGEST_COPY, self._room):
            return False
        self._room -= size
        return True

    def _watch(self, found: Reached, sign: Callable[[Any], object]) -> None:
        self._watched.append((found, partial(sign, found.thing), sign(found.thing)))


def _may_move_unseen(found: Reached) -> bool:
    """Say whether it shows no position and is the user's. Libraries keep idle iterators, which are not worth a line."""
    return (found.is_named or is_users_generator(found.thing)) and not shows_its_position(found.thing)


def _place_of(found: Reached) -> str:
    return _quoted(found.name) if found.is_named else f"one in {_quoted(found.name)}"


def _quoted(name: str) -> str:
    return f"`{name}`" if name else "the target"


def _listed(names: Iterable[str]) -> str:
    return first_few(list(dict.fromkeys(names)), _MOST_NAMES)
