"""Putting back a `queue.Queue` that no other thread has used meanwhile."""

from __future__ import annotations

import queue
from collections.abc import Iterable
from typing import Any

from gradviz.record.cpython.patches import Patches
from gradviz.record.rehearsal.objects.reach import Reached


class Queues:
    """Keeps the items of queues. One that another thread uses is a stream: what that thread did cannot be undone."""

    def __init__(self) -> None:
        self._kept: list[tuple[Reached, list[object], int]] = []  # with its items, and its count of unfinished tasks
        self._used: set[int] = set()  # by the checking thread
        self._drawn_from: set[int] = set()  # by the checking thread
        self._shared: set[int] = set()

    def keep(self, found: Reached) -> None:
        with found.thing.mutex:
            self._kept.append((found, list(found.thing.queue), found.thing.unfinished_tasks))

    def watch(self, patches: Patches) -> None:
        """Note who uses the queues, until the patches are undone."""
        for cls in (queue.Queue, queue.LifoQueue, queue.PriorityQueue):
            patches.wrap(cls, "_put", self._on_put, elsewhere=self._on_use_elsewhere)
            patches.wrap(cls, "_get", self._on_get, elsewhere=self._on_use_elsewhere)

    def restore(self) -> Iterable[Reached]:
        """Put the items back. Returns the queues whose items stay taken."""
        for found, items, unfinished in self._kept:
            if id(thing := found.thing) in self._used - self._shared:
                with thing.mutex:
                    thing.queue.clear()
                    thing.queue.extend(items)
                    thing.unfinished_tasks = unfinished
                    for condition in (thing.not_empty, thing.not_full, thing.all_tasks_done):
                        condition.notify_all()
        return [found for found, _, _ in self._kept if id(found.thing) in self._drawn_from & self._shared]

    def _on_put(self, original: Any, items: object, item: object) -> None:
        self._used.add(id(items))
        original(items, item)

    def _on_get(self, original: Any, items: object) -> object:
        self._used.add(id(items))
        self._drawn_from.add(id(items))
        return original(items)

    def _on_use_elsewhere(self, original: Any, items: object, *item: object) -> object:
        self._shared.add(id(items))
        return original(items, *item)
