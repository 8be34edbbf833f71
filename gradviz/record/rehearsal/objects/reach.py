"""The walk: everything that some code can reach through its names, attributes, items and closures."""

from __future__ import annotations

import builtins
import functools
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from types import BuiltinMethodType, CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from gradviz.record.cpython.bytecode import global_names
from gradviz.record.cpython.heap import attributes_of, held_by
from gradviz.record.rehearsal.objects.kinds import Kind, is_unbuilt, kind_of
from gradviz.record.source.ownership import is_users_class, is_users_module

# A longer container may be a data set. Its items come last, and all such containers together get a small budget.
LONG = 256
_MOST_OBJECTS = 500_000
_MOST_IN_LONG_CONTAINERS = 20_000
_ATOMS = frozenset(
    map(id, (type(None), bool, int, float, complex, str, bytes, range, np.float32, np.float64, np.int64))
)
_SEQUENCES = (list, tuple, set, frozenset, deque)


@dataclass(frozen=True, slots=True, eq=False)
class Code:
    """Code with the namespace in which it looks up its global names."""

    code: CodeType
    namespace: dict[str, Any]


@dataclass(frozen=True, slots=True, eq=False)
class Globals:
    """The names of a module that some code may bind to other values."""

    namespace: dict[str, Any]
    names: frozenset[str]


class Reached(NamedTuple):
    thing: Any
    kind: Kind
    name: str  # of the nearest variable that leads to it; empty if there is none
    is_named: bool  # that variable holds the thing itself
    builder: dict[str, Any] | None  # the attributes of the unbuilt layer or optimizer that it is a part of


_Step = tuple[Any, str, bool, dict[str, Any] | None]  # as in Reached, less the kind


class Walk:
    """Yields each object once, nearest first. Without `follows_code`, functions, classes and tables lead nowhere."""

    def __init__(self, roots: Iterable[tuple[str, object]], follows_code: bool = True) -> None:
        self.cut_short_in: str | None = None  # the name under which the walk met more objects than it can keep
        self.passed_over: list[Reached] = []  # the long containers whose items it has not all met
        self._follows_code = follows_code
        self._todo: deque[_Step] = deque((thing, name, True, None) for name, thing in roots)
        self._long: list[tuple[int, _Step]] = []
        self._seen: dict[int, object] = {id(sys.modules): None, id(vars(builtins)): None}
        self._kinds: dict[int, Kind] = {}  # by the id of the type

    def __iter__(self) -> Iterator[Reached]:
        yield from self._visit(_MOST_OBJECTS)
        if self._todo:
            self.cut_short_in = self._todo[0][1]
            return
        limit = len(self._seen) + _MOST_IN_LONG_CONTAINERS
        for length, (container, name, _, builder) in sorted(self._long, key=lambda long: long[0]):
            if has_room := len(self._seen) + length < limit:
                self._add(items_of(container), name, builder)
                yield from self._visit(limit)
            if self._todo or not has_room:
                self.passed_over.append(Reached(container, kind_of(container), name, False, builder))
            self._todo.clear()

    def _visit(self, limit: int) -> Iterator[Reached]:
        todo, seen, kinds = self._todo, self._seen, self._kinds
        while todo and len(seen) < limit:
            thing, name, is_named, builder = todo.popleft()
            if id(thing) in seen or id(type(thing)) in _ATOMS:
                continue
            seen[id(thing)] = thing
            kind = kinds.get(id(type(thing)))
            if kind is None:
                kind = kinds[id(type(thing))] = kind_of(thing)
                if self._follows_code:
                    todo.append((type(thing), name, False, None))
            attributes = attributes_of(thing) if kind.is_plain and kind.has_attributes else None
            if (
                attributes
                and kind.stays_built
                and (kind.is_variable or "built" in attributes or is_unbuilt(attributes))
            ):
                builder = attributes if is_unbuilt(attributes) else None
            if type(thing) is dict and "__builtins__" in thing:  # a whole module's names
                continue
            yield Reached(thing, kind, name, is_named, builder)
            if attributes is not None:
                seen[id(attributes)] = attributes
                self._add([part for key, part in dict.items(attributes) if key not in kind.left_alone], name, builder)
            if kind.is_plain:
                self._enter_plain(thing, kind, name, builder)
            else:
                self._enter_opaque(thing, kind, name, builder)

    def _add(self, things: Iterable[object], name: str, builder: dict[str, Any] | None = None) -> None:
        self._todo.extend([(thing, name, False, builder) for thing in things if id(type(thing)) not in _ATOMS])

    def _add_named(self, pairs: Iterable[tuple[str, object]]) -> None:
        self._todo.extend([(thing, name, True, None) for name, thing in pairs])

    def _enter_plain(self, thing: Any, kind: Kind, name: str, builder: dict[str, Any] | None) -> None:
        for slot in kind.slots:
            with suppress(AttributeError):
                self._add([slot.__get__(thing)], name, builder)
        length = length_of(thing)
        if length > LONG:
            self._long.append((length, (thing, name, False, builder)))
        elif length:
            self._add(items_of(thing), name, builder)

    def _enter_opaque(self, thing: Any, kind: Kind, name: str, builder: dict[str, Any] | None) -> None:
        """Follow the few ways out of an object that cannot itself be put back."""
        cls = type(thing)
        if cls is frozenset:
            self._add(thing, name, builder)
        elif "_csv.writer" in kind.names:  # it shows its file to nobody but the collector
            self._add(held_by(thing), name)
        elif "sqlite3.Cursor" in kind.names:
            self._add([thing.connection], name)
        elif kind.is_proxy:
            self._add([getattr(thing, "__wrapped__", None)], name, builder)
        elif issubclass(cls, np.random.Generator):
            self._add([thing.bit_generator], name)
        elif not self._follows_code:
            return
        elif "pandas.NDFrame" in kind.names:
            self._add(_arrays_of_table(thing), name)
        elif cls is Code:
            self._enter_code(thing.code, thing.namespace)
        elif cls is FunctionType:
            self._enter_function(thing, name)
        elif cls is CellType:
            with suppress(ValueError):  # not bound yet
                self._add_named([(name, thing.cell_contents)])
        elif issubclass(cls, functools.partial):
            self._add([thing.func], name)
            self._add_named([*zip(_parameter_names(thing), thing.args, strict=False), *thing.keywords.items()])
        elif cls is MethodType or cls is BuiltinMethodType:
            self._add([thing.__self__, getattr(thing, "__func__", None)], name)
        elif cls is property:
            self._add([thing.fget, thing.fset], name)
        elif cls is staticmethod or cls is classmethod:
            self._add([thing.__func__], name)
        elif issubclass(cls, type):
            if is_users_class(thing):
                self._add([*thing.__bases__, *class_attributes(thing, with_methods=True).values()], name)
        elif callable(thing):  # a compiled function
            self._add([attributes_of(thing).get("__wrapped__")], name)

    def _enter_function(self, function: FunctionType, name: str) -> None:
        code = function.__code__
        self._add_named(zip(code.co_freevars, function.__closure__ or (), strict=True))
        self._add([function.__dict__], name)
        if is_users_module(function.__globals__, code.co_filename):
            self._add([function.__defaults__, function.__kwdefaults__], name)
            self._enter_code(code, function.__globals__)

    def _enter_code(self, code: CodeType, namespace: dict[str, Any]) -> None:
        uses = global_names(code)
        self._add([Globals(namespace, uses.carried)], "")
        named = [(name, namespace[name]) for name in uses.read if name in namespace]
        named += [(name, sys.modules[name]) for name in uses.imported if name in sys.modules]
        modules: set[int] = set()
        for _, module in named:  # it grows: `config.paths.root` leads through two modules
            names = attributes_of(module) if issubclass(type(module), ModuleType) else {}
            if id(module) not in modules and is_users_module(names):
                modules.add(id(module))
                used = uses.attributes.intersection(names)
                self._add([Globals(names, used)], "")
                named += [(name, names[name]) for name in used]
        self._add_named(named)


def length_of(thing: Any) -> int:
    """Give the length of a built-in container, whatever a subclass says, and 0 for any other object."""
    for base in (dict, *_SEQUENCES):
        if issubclass(type(thing), base):
            return base.__len__(thing)
    return 0


def class_attributes(cls: type, with_methods: bool = False) -> dict[str, Any]:
    """Give the attributes that a class's body or its users set, without Python's own."""
    return {
        name: value
        for name, value in vars(cls).items()
        if not name.startswith("__") or (with_methods and type(value) is FunctionType)
    }


def items_of(container: Any) -> list[Any]:
    """List the values of a built-in container, whatever a subclass says."""
    if issubclass(type(container), dict):
        return list(dict.values(container))
    base = next(base for base in _SEQUENCES if issubclass(type(container), base))
    return list(base.__iter__(container))


def _arrays_of_table(table: Any) -> list[Any]:
    """List the NumPy arrays that hold a pandas table's values, also inside dates, categories and nullable numbers."""
    columns = [block.values for block in getattr(attributes_of(table).get("_mgr"), "blocks", ())]
    inner = [getattr(column, name, None) for column in columns for name in ("_ndarray", "_data", "_mask")]
    return [each for each in (*columns, *inner) if type(each) is np.ndarray]


def _parameter_names(call: functools.partial[Any]) -> list[str]:
    """A name for each of a call's arguments, as far as a plain function tells them."""
    function = call.func
    names = function.__code__.co_varnames[: function.__code__.co_argcount] if type(function) is FunctionType else ()
    return [*names, *[""] * len(call.args)]
