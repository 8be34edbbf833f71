"""Waking up when the checked code is itself what first imports a library."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType


class _Watcher:
    def __init__(self, name: str, wake: Callable[[], object]) -> None:
        self.name = name
        self.wake: Callable[[], object] | None = wake

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target) if name == self.name else None
        if spec is None or spec.loader is None:
            return None
        loader, execute = spec.loader, spec.loader.exec_module

        def execute_then_wake(module: ModuleType) -> None:
            del vars(loader)["exec_module"]
            execute(module)
            if self.wake is not None:
                self.wake()

        vars(loader)["exec_module"] = execute_then_wake
        return spec


@contextmanager
def once_imported(name: str, wake: Callable[[], object]) -> Iterator[None]:
    """Call `wake` now if the module is imported, else when the block imports it."""
    if name in sys.modules:
        wake()
        yield
        return
    watcher = _Watcher(name, wake)
    sys.meta_path.insert(0, watcher)
    try:
        yield
    finally:
        watcher.wake = None
        sys.meta_path.remove(watcher)
