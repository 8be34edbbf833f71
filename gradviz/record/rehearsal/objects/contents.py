"""What one object holds, one level deep, as a function that puts it back.

Containers are read and written through their built-in base class, so that no subclass sees it or tracks it. Nothing is
written unless it has changed.
"""

from __future__ import annotations

from collections import OrderedDict, deque
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from operator import is_
from types import CellType
from typing import Any

import numpy as np

from gradviz.record.cpython.heap import attributes_of
from gradviz.record.rehearsal.objects.kinds import Kind, kind_of
from gradviz.record.rehearsal.objects.reach import Globals, class_attributes
from gradviz.record.source.ownership import is_users_class

Restore = Callable[[], object]
_HOOK_TABLES = ("_backward_hooks", "_post_accumulate_grad_hooks")
_UNSET: Any = object()


def keep(thing: Any, kind: Kind) -> list[Restore]:
    """What puts the object back as it is now. Empty for one that cannot change, or cannot be put back."""
    cls = type(thing)
    if kind.is_plain:
        restores = [_instance(thing, kind)] if kind.has_attributes or kind.slots else []
        if issubclass(cls, dict):
            restores.append(keep_mapping(thing))
        elif issubclass(cls, list | deque | set | bytearray):
            restores.append(_collection(thing))
        return restores
    if kind.generator_state:
        return [_generator(thing, kind.generator_state)]
    if "torch.Tensor" in kind.names:
        return [_hooks(thing)]
    if "pandas.NDFrame" in kind.names:
        return [_table(thing)]
    if cls is CellType:
        return [_cell(thing)]
    if cls is Globals:
        return [keep_names(thing.namespace, thing.names)]
    if issubclass(cls, np.ndarray):
        return [_array(thing)]
    if issubclass(cls, type) and is_users_class(thing):
        return [_class(thing)]
    return []


def own_state(owner: object) -> Restore:
    """What puts back an object's attributes and the containers in them, but not the other objects that it refers to.

    It is for those that a backend sees at work, such as an optimizer, and that the checked code may have just made.
    """
    restores, todo, seen = keep(owner, kind_of(owner)), list(attributes_of(owner).values()), set[int]()
    while todo:
        part = todo.pop()
        if issubclass(type(part), dict | list | deque | set) and id(part) not in seen:
            seen.add(id(part))
            restores += keep(part, kind_of(part))
            todo += part.values() if isinstance(part, dict) else part
    return lambda: [restore() for restore in restores]


def keep_mapping(mapping: dict[Any, Any]) -> Restore:
    base: Any = OrderedDict if issubclass(type(mapping), OrderedDict) else dict
    keys, values = list(base.keys(mapping)), list(base.values(mapping))

    def restore() -> None:
        if _are_same(keys, base.keys(mapping)) and _are_same(values, base.values(mapping)):
            return
        # Other threads may be reading, so it is emptied only if the order of its keys has changed.
        old = set(map(id, keys))
        for key in [key for key in base.keys(mapping) if id(key) not in old]:
            base.__delitem__(mapping, key)
        if not all(map(is_, keys, base.keys(mapping))):
            base.clear(mapping)
        for key, value in zip(keys, values, strict=True):
            base.__setitem__(mapping, key, value)

    return restore


def keep_names(namespace: dict[str, Any], names: Iterable[str]) -> Restore:
    """Give what puts these names back. Only those that exist are kept, since a name that the code makes stays."""
    before = {name: namespace[name] for name in names if name in namespace}
    return lambda: namespace.update(before)


def _are_same(before: Collection[object], now: Collection[object]) -> bool:
    return len(before) == len(now) and all(map(is_, before, now))


def _collection(collection: Any) -> Restore:
    base: Any = next(base for base in (list, deque, set, bytearray) if issubclass(type(collection), base))
    items = list(base.__iter__(collection))

    def restore() -> None:
        if not _are_same(items, list(base.__iter__(collection))):
            base.clear(collection)
            (base.update if base is set else base.extend)(collection, items)

    return restore


def _instance(thing: object, kind: Kind) -> Restore:
    cls, attributes = type(thing), attributes_of(thing)
    restore_attributes = keep_mapping(attributes)
    slots = [(slot, _read(slot, thing)) for slot in kind.slots]

    def restore() -> None:
        if type(thing) is not cls:
            object.__setattr__(thing, "__class__", cls)
        if attributes and attributes_of(thing) is not attributes:
            object.__setattr__(thing, "__dict__", attributes)
        restore_attributes()
        for slot, value in slots:
            if _read(slot, thing) is value:
                continue
            if value is _UNSET:
                slot.__delete__(thing)
            else:
                slot.__set__(thing, value)

    return restore


def _read(slot: Any, thing: object) -> object:
    try:
        return slot.__get__(thing)
    except AttributeError:
        return _UNSET


def _hooks(tensor: Any) -> Restore:
    """Keep the gradient hooks of a PyTorch tensor. It has no table of them until it gets its first."""
    before = {name: dict(getattr(tensor, name) or {}) for name in _HOOK_TABLES}

    def restore() -> None:
        for name, hooks in before.items():
            if (table := getattr(tensor, name)) is not None and table != hooks:
                table.clear()
                table.update(hooks)

    return restore


def _table(table: Any) -> Restore:
    """Keep which columns and rows a pandas table has. The arrays of their values are kept like any others."""
    attributes, before = attributes_of(table), table.copy(deep=False)

    def restore() -> None:
        attributes["_mgr"] = before.copy(deep=False)._mgr
        attributes.get("_item_cache", {}).clear()  # pandas 2 keeps the columns that it has handed out

    return restore


def _cell(cell: CellType) -> Restore:
    with suppress(ValueError):  # not bound yet, so what the code binds stays
        value = cell.cell_contents
        return lambda: setattr(cell, "cell_contents", value)
    return lambda: None


def _class(cls: type) -> Restore:
    before = class_attributes(cls)

    def restore() -> None:
        for name, value in before.items():
            if vars(cls).get(name, _UNSET) is not value:
                type.__setattr__(cls, name, value)

    return restore


def _generator(generator: Any, accessors: tuple[str, ...]) -> Restore:
    if len(accessors) == 1:
        state = getattr(generator, accessors[0])
        return lambda: setattr(generator, accessors[0], state)
    state = getattr(generator, accessors[0])()
    return lambda: getattr(generator, accessors[1])(state)


def _array(array: Any) -> Restore:
    elements = np.array(array, subok=False)

    def restore() -> None:
        plain = np.asarray(array)
        if plain.tobytes() != elements.tobytes():
            plain[...] = elements

    return restore
