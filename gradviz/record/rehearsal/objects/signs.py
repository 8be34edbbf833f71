"""Cheap signs of change in what cannot be put back, so that the report can name it."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterator
from types import GeneratorType
from typing import Any

import numpy as np

from gradviz.record.cpython.heap import attributes_of, held_by
from gradviz.record.rehearsal.objects.kinds import kind_of
from gradviz.record.rehearsal.objects.reach import items_of, length_of
from gradviz.record.source.files import is_user_file

_SAMPLES = 1024
_ROWS = 16
_DEEPEST_ITEM = 2  # as in a record with a list of numbers
_DEEPEST_ITERATOR = 4  # as in cycle(enumerate(loader)), whose own iterator counts its batches


def sample_of(data: Any, count: int = _SAMPLES) -> object:
    """A few evenly spread elements of an array or a `bytearray`."""
    array = np.asarray(data)
    return array.shape, array.flat[np.linspace(0, array.size - 1, min(count, array.size), dtype=np.intp)].tobytes()


def some_items_of(container: Any) -> list[object]:
    """A few evenly spread items of a long container."""
    items = items_of(container)
    return items[:: len(items) // _ROWS + 1]


def sample_of_parts(things: list[object], depth: int = _DEEPEST_ITEM) -> list[object]:
    """What the objects hold, down to numbers and samples of arrays. Of anything else only the type counts."""
    signs: list[object] = []
    for thing in things:
        if type(thing) is np.ndarray:
            signs.append(sample_of(thing, _ROWS))
        elif type(thing) in (int, float, bool, str) or issubclass(type(thing), np.number):
            signs.append(repr(thing))
        elif depth and kind_of(thing).is_plain:
            items = some_items_of(thing) if length_of(thing) else []
            signs.append((length_of(thing), sample_of_parts([*items, *attributes_of(thing).values()], depth - 1)))
        else:
            signs.append(id(type(thing)))
    return signs


def sample_of_table(table: Any) -> object:
    """The shape of a pandas table, and a few evenly spread rows as text, in which NaN equals NaN."""
    return table.shape, repr(table.iloc[:: len(table) // _ROWS + 1].to_numpy().tolist())


def is_reshuffled(dataset: Any) -> bool:
    """Whether a `tf.data` pipeline shuffles, and so counts in native code how often it has been read."""
    stages = [dataset]
    for stage in stages:
        stages += stage._inputs()
    return any(vars(stage).get("_reshuffle_each_iteration") for stage in stages)


def is_users_generator(thing: object) -> bool:
    return type(thing) is GeneratorType and is_user_file(thing.gi_code.co_filename)


def position_of(iterator: Any, depth: int = _DEEPEST_ITERATOR) -> list[object]:
    """What can be seen of how far an iterator has got, without moving it."""
    cls = type(iterator)
    signs: list[object] = []
    if cls is GeneratorType:
        signs.append(iterator.gi_frame and iterator.gi_frame.f_lasti)
    elif cls is itertools.count:
        signs.append(repr(iterator))
    elif cls.__module__ == "builtins":
        signs.append(operator.length_hint(iterator, -1))
    for part in _parts(iterator):
        if type(part) is int:
            signs.append(part)
        elif depth and kind_of(part).is_iterator:
            signs.append(position_of(part, depth - 1))
    return signs


def shows_its_position(iterator: object) -> bool:
    """Say whether a move of the iterator would show. A generator, or one that counts in native code, gives no sign."""
    if type(iterator) is itertools.count or (
        type(iterator).__module__ == "builtins" and hasattr(iterator, "__length_hint__")
    ):
        return True
    return any(type(part) is int for part in attributes_of(iterator).values())


def _parts(iterator: object) -> Iterator[Any]:
    for part in attributes_of(iterator).values() or held_by(iterator):
        yield from part[:_SAMPLES] if type(part) is tuple else [part]  # `zip` and `map` keep a tuple of iterators
