"""The state of all that the checked code can reach, as it was before the run."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from io import IOBase
from typing import Any

import numpy as np

from gradviz.listing import first_few
from gradviz.record.rehearsal.objects.contents import Restore, keep
from gradviz.record.rehearsal.objects.kinds import is_unbuilt, kind_of
from gradviz.record.rehearsal.objects.reach import LONG, Globals, Reached, Walk, length_of
from gradviz.record.rehearsal.objects.signs import (
    is_reshuffled,
    is_users_generator,
    position_of,
    sample_of,
    sample_of_table,
    shows_its_position,
)
from gradviz.record.rehearsal.tapes import is_taped

# Data sets are not copied. These limits, in bytes, tell them from a buffer, a history or weights kept in NumPy.
_LARGEST_COPY = 2**22
_ALL_LARGE_COPIES = 2**25
_POINTER = 8
_MOST_NAMES = 4


class SavedObjects:
    """Keeps the objects' contents when it is made, and puts them back in `restore`."""

    def __init__(self, roots: Iterable[tuple[str, object]]) -> None:
        self.open_files: list[IOBase] = []
        self.namespaces: dict[int, dict[str, Any]] = {}  # of the user's code in reach
        self._reached: dict[int, object] = {}
        self._kept: list[tuple[Reached, list[Restore]]] = []
        self._watched: list[tuple[Reached, Callable[[], object], object]] = []  # with a sign of change, and its value
        self._reshuffled: list[str] = []
        self._room = _ALL_LARGE_COPIES
        walk = Walk(roots)
        for found in walk:
            self._reached[id(found.thing)] = found.thing
            self._keep(found)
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
        changed = self._put_back()
        moved = []
        for found, sign, before in self._watched:
            if not found.kind.is_iterator:
                if sign() != before:
                    changed.append(found.name)
            elif sign() != before or _may_move_unseen(found):
                moved.append(_quoted(found.name) if found.is_named else f"one in {_quoted(found.name)}")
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
        thing, cls = found.thing, type(found.thing)
        if cls is Globals:
            self.namespaces[id(thing.namespace)] = thing.namespace
        if issubclass(cls, IOBase):
            self.open_files.append(thing)
        if found.kind.is_iterator and not found.kind.is_plain:
            if not issubclass(cls, IOBase) and not is_taped(thing):
                self._watch(found, position_of)
        elif "tensorflow.DatasetV2" in found.kind.names:
            if is_reshuffled(thing):
                self._reshuffled.append(found.name)
        elif "pandas.NDFrame" in found.kind.names:
            self._watch(found, sample_of_table)
        elif issubclass(cls, np.ndarray) and not (thing.flags.writeable and thing.size):
            return
        elif not self._has_room_for(found):
            self._watch(found, sample_of)
        elif restores := keep(thing, found.kind):
            self._kept.append((found, restores))

    def _has_room_for(self, found: Reached) -> bool:
        if issubclass(type(found.thing), np.ndarray | bytearray):
            size = len(found.thing) if type(found.thing) is bytearray else found.thing.nbytes
        else:
            size = _POINTER * length_of(found.thing) if found.kind.is_plain else 0
        if size <= _POINTER * LONG:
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


def _quoted(name: str) -> str:
    return f"`{name}`" if name else "the target"


def _listed(names: Iterable[str]) -> str:
    return first_few(list(dict.fromkeys(names)), _MOST_NAMES)
