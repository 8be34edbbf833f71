"""Noting what an iterator gives, to give it again: few iterators can be copied or wound back.

The methods of a Python class are patched, so that the iterator stays the object that a framework knows. One that is
written in C, such as a generator, needs a `StandIn` in the variable that holds it.
"""

from __future__ import annotations

import copy
import math
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, lru_cache, partial, wraps
from io import IOBase
from threading import get_ident
from types import FunctionType
from typing import Any

from gradviz.record.cpython.patches import Patches

_FETCHING_METHODS = ("__next__", "next", "get_next", "get_next_as_optional")
# Of one iterator in one step. More than this is a sweep over a data set, which must not stay in memory.
_MOST_ELEMENTS = 2**27
_LEAST_ELEMENTS_OF_AN_ITEM = 2**13

_running: dict[int, Tape] = {}  # by the id of the iterator


class StandIn:
    """An iterator of a Python class that passes everything on to a native one."""

    __slots__ = ("original",)

    def __init__(self, original: Iterator[Any]) -> None:
        self.original = original

    def __next__(self) -> Any:
        return next(self.original)

    def __iter__(self) -> StandIn:
        return self

    def __getattr__(self, name: str) -> Any:
        return getattr(self.original, name)

    def __repr__(self) -> str:
        return repr(self.original)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.original.__reduce_ex__(protocol)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.original)


def needs_stand_in(thing: object) -> bool:
    cls: type = type(thing)
    return type(cls) is type and _is_native_iterator(cls)


def can_be_taped(thing: object) -> bool:
    cls: type = type(thing)
    return hasattr(cls, "__next__") and bool(_fetching_methods(cls)) and not isinstance(thing, IOBase)


def is_taped(thing: object) -> bool:
    """Say whether the iterator gives its items from a tape at present, or to one."""
    return id(thing) in _running


class Tape:
    """The items that one iterator gave in one step. `keep` gives what puts an item back as it was."""

    def __init__(self, iterator: object, keep: Callable[[object], Callable[[], object]]) -> None:
        self._iterator = iterator
        self._keep = keep
        self._items: list[tuple[object, Callable[[], object]]] = []
        self._end: Exception | None = None  # what it raised after them
        self._room = _MOST_ELEMENTS
        self._position: int | None = None  # None while it records
        self._thread: int | None = None  # None while a fetch is running, since one method may call another

    @contextmanager
    def running(self, is_playing: bool) -> Iterator[None]:
        """Record or play in this thread. Beyond the end of the tape, the iterator itself goes on."""
        self._position, self._thread = 0 if is_playing else None, get_ident()
        cls: type = type(self._iterator)
        with Patches() as patches:
            patches.callback(_running.pop, id(self._iterator), None)
            _running[id(self._iterator)] = self
            for name, method in _fetching_methods(cls).items():
                patches.replace(cls, name, _tap(method, "torch._dynamo" in sys.modules))
            yield

    def fetch(self, original: Callable[[], object]) -> object:
        if self._thread != get_ident() or _is_building_graph():
            return original()
        if self._position is None:
            return self._record(original)
        if self._position < len(self._items):
            item, put_back = self._items[self._position]
            self._position += 1
            put_back()
            return item
        if self._end is not None:
            raise copy.copy(self._end)
        return original()

    def _record(self, original: Callable[[], object]) -> object:
        try:
            self._thread = None
            item = original()
        except Exception as end:
            with suppress(TypeError):  # a copy has no traceback, which would keep the step's frames alive
                self._end = copy.copy(end) if self._room > 0 else None
            raise
        finally:
            self._thread = get_ident()
        if self._room > 0:
            self._room -= max(_elements_in(item), _LEAST_ELEMENTS_OF_AN_ITEM)
            self._items.append((item, self._keep(item)))
        return item


@lru_cache(maxsize=1024)
def _is_native_iterator(cls: type) -> bool:
    return cls.__module__ in ("builtins", "itertools") and hasattr(cls, "__next__")


@lru_cache(maxsize=1024)
def _fetching_methods(cls: type) -> dict[str, Callable[..., object]]:
    methods = {name: getattr(cls, name, None) for name in _FETCHING_METHODS}
    return {name: method for name, method in methods.items() if type(method) is FunctionType}


@cache
def _tap(method: Callable[..., object], has_compiler: bool) -> Callable[..., object]:
    """Wrap a method, alike in every step. `torch.compile` sees only the method, so no graph changes."""
    is_compiling, from_tape = bool, Tape.fetch
    if has_compiler:
        compiler = sys.modules["torch"].compiler
        is_compiling, from_tape = compiler.is_dynamo_compiling, compiler.disable(Tape.fetch)

    @wraps(method)
    def fetch(iterator: object, /, *args: Any, **kwargs: Any) -> object:
        if is_compiling() or (tape := _running.get(id(iterator))) is None:
            return method(iterator, *args, **kwargs)
        return from_tape(tape, partial(method, iterator, *args, **kwargs))

    return fetch


def _is_building_graph() -> bool:
    """Say whether a fetch would only add an op to a graph, and give no values."""
    return bool(getattr(sys.modules.get("tensorflow"), "inside_function", bool)())


def _elements_in(item: Any, depth: int = 3) -> int:
    if depth and isinstance(item, dict | list | tuple):
        return sum(_elements_in(part, depth - 1) for part in (item.values() if isinstance(item, dict) else item))
    shape = getattr(item, "shape", ()) if hasattr(type(item), "__array__") else ()
    return math.prod(int(size or 1) for size in shape)
