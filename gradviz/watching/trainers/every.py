"""Watching each trainer of a program that knows nothing of gradviz."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

from gradviz.record.cpython.patches import Patches
from gradviz.watching.steps import Steps
from gradviz.watching.trainers.ranks import watch_other_ranks
from gradviz.watching.trainers.table import Library, around_entries, watching

_MOST_KEPT = 4  # a run that is kept for its trainer's next call keeps its model alive


@contextmanager
def watching_every_trainer(
    make_steps: Callable[[], Steps], paused: Callable[[], AbstractContextManager[object]]
) -> Iterator[None]:
    """Watch each trainer in the block as a run of its own, while the program's watcher is `paused`."""
    kept: dict[int, tuple[object, Steps]] = {}  # by the trainer's id, the latest last

    @contextmanager
    def training(trainer: object, library: Library) -> Iterator[None]:
        steps = kept.pop(id(trainer))[1] if id(trainer) in kept else make_steps()
        if library.goes_on:
            kept[id(trainer)] = trainer, steps
        if len(kept) > _MOST_KEPT:
            del kept[next(iter(kept))]
        with paused(), watching(trainer, library, steps):
            yield

    with Patches() as patches, around_entries(training):
        watch_other_ranks(patches)
        yield
