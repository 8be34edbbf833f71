"""The packages that some code would use, told from what is in its reach and without running it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

from gradviz.record.cpython.bytecode import global_names, used_imports
from gradviz.record.cpython.heap import attributes_of
from gradviz.record.rehearsal.objects.reach import Code, Reached, Walk
from gradviz.record.source.ownership import is_users_module, module_of


def packages_used_by(roots: Iterable[object]) -> set[str]:
    """Name the top package of each object and function in reach, and of each module that the user's code reads."""
    return {name.partition(".")[0] for found in Walk(("", root) for root in roots) for name in _homes_of(found)}


def _homes_of(found: Reached) -> Iterator[str]:
    """Yield dotted names that begin with the packages behind one thing. A module that is only imported gives none."""
    thing = found.thing
    if type(thing) is Code:
        yield from _modules_read_by(thing.code, thing.namespace)
    elif type(thing) is FunctionType:
        yield str(thing.__module__)
        if is_users_module(thing.__globals__, thing.__code__.co_filename):
            yield from _modules_read_by(thing.__code__, thing.__globals__)
    elif issubclass(type(thing), type):
        yield module_of(thing)
    elif not issubclass(type(thing), ModuleType):
        yield from found.kind.names


def _modules_read_by(code: CodeType, namespace: dict[str, Any]) -> Iterator[str]:
    yield from used_imports(code)
    for name in global_names(code).read:
        if issubclass(type(value := namespace.get(name)), ModuleType):
            yield str(attributes_of(value).get("__name__"))
