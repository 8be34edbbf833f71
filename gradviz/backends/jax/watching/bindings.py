"""The names under which code keeps its arrays between calls. JAX code rebinds these where others write to weights."""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from types import CellType, FunctionType, MethodType, SimpleNamespace
from typing import Any

from gradviz.backends.jax.measure import holds_arrays
from gradviz.record.cpython.bytecode import global_names
from gradviz.record.source.files import is_user_file
from gradviz.record.source.ownership import is_users_class

_MOST_OBJECTS = 5_000  # the search runs before every training step
_MOST_ITEMS = 1_000  # a longer list or dict is data, or a log


class Bindings:
    """The closures, globals, attributes and items within `depth` containers of the roots, as they are now."""

    def __init__(self, roots: Iterable[object], depth: int) -> None:
        self._containers: list[tuple[Any, dict[Any, Any]]] = []  # each with its contents
        self._cells: list[tuple[CellType, object]] = []
        todo = deque((root, depth) for root in roots)
        seen: set[int] = set()
        while todo and len(seen) < _MOST_OBJECTS:
            thing: Any
            thing, left = todo.popleft()
            if id(thing) in seen:
                continue
            seen.add(id(thing))
            if type(thing) is functools.partial:
                todo.extendleft((part, left) for part in (thing.func, *thing.args, *thing.keywords.values()))
            elif type(thing) is MethodType:
                todo.extendleft((part, left) for part in (thing.__func__, thing.__self__))
            elif type(thing) is FunctionType:  # a helper's names are as near as its caller's
                todo.extend((part, left) for part in self._keep(thing))
            elif (parts := self._keep(thing)) and left:
                todo.extend((part, left - 1) for part in parts)

    def restore(self) -> None:
        """Put back the names that held JAX arrays. Others, such as a count of calls, are ordinary side effects."""
        for cell, old in self._cells:
            if holds_arrays(old):
                cell.cell_contents = old
        for container, contents in self._containers:
            for key, old in contents.items():
                with suppress(LookupError):  # the code has removed it
                    if container[key] is not old and holds_arrays(old):
                        container[key] = old

    def _keep(self, thing: Any) -> Iterable[object]:
        """Remember an object's contents, and give the objects that it leads to."""
        kind: type = type(thing)
        if kind is FunctionType:
            return self._keep_names_of(thing) if is_user_file(thing.__code__.co_filename) else ()
        container = vars(thing) if _has_own_attributes(kind) else thing
        if type(container) not in (dict, list, tuple) or len(container) > _MOST_ITEMS:
            return ()
        contents = dict(container if type(container) is dict else enumerate(container))
        self._containers.append((container, contents))
        return contents.values()

    def _keep_names_of(self, function: FunctionType) -> list[object]:
        start = len(self._cells)
        names = function.__globals__
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # not bound yet
                self._cells.append((cell, cell.cell_contents))
        used = global_names(function.__code__)
        self._containers.append((names, {name: names[name] for name in used.carried if name in names}))
        return [*(old for _, old in self._cells[start:]), *(names[name] for name in used.read if name in names)]


@functools.lru_cache(maxsize=1024)
def _has_own_attributes(kind: type) -> bool:
    is_users = kind is SimpleNamespace or is_users_class(kind)
    return is_users and bool(kind.__dictoffset__) and not issubclass(kind, type)
