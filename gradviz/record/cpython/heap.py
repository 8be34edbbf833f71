"""Looking at objects past their own interface, and searching the heap.

A search reads every object, which takes about 0.1 s once a framework is imported, so it is a last resort.
"""

from __future__ import annotations

import gc
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from itertools import chain, compress, starmap
from types import CellType, FunctionType
from typing import Any, NamedTuple


class Reference(NamedTuple):
    """A place that holds a function."""

    read: Callable[[], object]
    write: Callable[[Any], object]


def attributes_of(thing: object) -> dict[str, Any]:
    """The object's own `__dict__`, whatever its class does about attribute access. Empty if it has none."""
    try:
        attributes = object.__getattribute__(thing, "__dict__")
    except (AttributeError, TypeError):
        return {}
    return attributes if issubclass(type(attributes), dict) else {}


def with_subclasses(*bases: type) -> list[type]:
    """List these classes and all that derive from them."""
    classes: dict[int, Any] = {}
    todo = list(bases)
    while todo:
        if id(cls := todo.pop()) not in classes:
            classes[id(cls)] = cls
            todo += type.__subclasses__(cls)
    return list(classes.values())


def instances_of(*bases: type) -> list[Any]:
    """Search the heap for the instances of these classes.

    A data loader's thread may be halfway through `tuple(generator)`, which raises SystemError if anything else holds
    that tuple. So the list of all objects is made, sifted and freed by native calls alone, which let no thread in.
    """
    wanted = set(map(id, with_subclasses(*bases)))
    objects: list[Any] = []
    filling: Iterator[Any] = filter(None, map(objects.extend, starmap(gc.get_objects, [()])))
    sifting = compress(objects, map(wanted.__contains__, map(id, map(type, objects))))
    emptying: Iterator[Any] = iter(objects.clear, None)
    return list(chain(filling, sifting, emptying))


def holders_of(*things: object) -> list[Any]:
    """Search the heap for the objects that refer to one of these."""
    return gc.get_referrers(*things)


def held_by(thing: object) -> list[Any]:
    """List what an object refers to, also in native fields that no attribute shows."""
    return gc.get_referents(thing)


def references_to(functions: Sequence[object], except_in: Collection[int]) -> list[Reference]:
    """Find the dicts, attributes, closures, defaults and `partial`s that hold the functions, less `except_in`."""
    wanted = set(map(id, functions))
    holders = [holder for holder in gc.get_referrers(*functions) if id(holder) not in except_in]
    defaults = [holder for holder in holders if type(holder) is tuple]
    holders += [holder for holder in gc.get_referrers(*defaults) if type(holder) is FunctionType]
    return [reference for holder in holders for reference in _references_in(holder, wanted)]


def _references_in(holder: Any, wanted: set[int]) -> Iterator[Reference]:
    if type(holder) is CellType:
        yield Reference(partial(getattr, holder, "cell_contents"), partial(setattr, holder, "cell_contents"))
    elif type(holder) is partial:
        yield Reference(partial(getattr, holder, "func"), partial(_set_function, holder))
    elif type(holder) is staticmethod:
        yield Reference(partial(getattr, holder, "__func__"), holder.__init__)  # type: ignore[misc]
    elif type(holder) is FunctionType:
        for index, default in enumerate(holder.__defaults__ or ()):
            if id(default) in wanted:
                yield Reference(partial(_default, holder, index), partial(_set_default, holder, index))
    else:
        mapping = holder if type(holder) is dict else attributes_of(holder)
        for key, value in list(mapping.items()):
            if id(value) in wanted and key != "__wrapped__":  # which only says what a wrapper stands for
                yield Reference(partial(mapping.get, key), partial(mapping.__setitem__, key))


def _set_function(call: Any, function: object) -> None:
    call.__setstate__((function, call.args, call.keywords, vars(call)))


def _default(function: Any, index: int) -> object:
    return function.__defaults__[index]


def _set_default(function: Any, index: int, value: object) -> None:
    function.__defaults__ = (*function.__defaults__[:index], value, *function.__defaults__[index + 1 :])
