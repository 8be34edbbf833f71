"""Watching each `fit` of a script that knows nothing of gradviz."""

from __future__ import annotations

import sys
from functools import partial
from typing import Any, Self

from gradviz.record.cpython.imports import FRONT_ENDS, once_imported
from gradviz.record.cpython.patches import Patches
from gradviz.watching.bad_step import BadStep
from gradviz.watching.watcher import Watcher, watch

_MOST_MODELS = 4


class EveryFit:
    """Patches Keras, whenever it is imported, so that each `fit` inside the block is watched."""

    def __init__(self) -> None:
        self.steps = 0
        self.bad_step: BadStep | None = None  # the first, also if the script catches it
        self._patches = Patches()
        self._watchers: dict[int, Watcher] = {}  # by the model's id

    def __enter__(self) -> Self:
        for name in FRONT_ENDS:
            self._patches.enter_context(once_imported(name, partial(self._install, name)))
        return self

    def __exit__(self, *exception: object) -> None:
        self._patches.close()

    def _install(self, name: str) -> None:
        self._patches.wrap(sys.modules[name].Model, "fit", self._fit)

    def _fit(self, original: Any, model: Any, /, *args: Any, **kwargs: Any) -> Any:
        # A new watcher would trace anew, which restarts seeded ops. Each keeps its model alive, so few are kept.
        watcher = self._watchers.pop(id(model), None) or watch(model)
        self._watchers = dict([*self._watchers.items(), (id(model), watcher)][-_MOST_MODELS:])
        steps_before = watcher._steps.count
        try:
            with watcher:
                return original(model, *args, **kwargs)
        except BadStep as bad_step:
            self.bad_step = self.bad_step or bad_step
            raise
        finally:
            self.steps += watcher._steps.count - steps_before
