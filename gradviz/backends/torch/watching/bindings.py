"""Putting back the tensors to which names were bound before a training step such as `w = w - rate * gradient`."""

from __future__ import annotations

import inspect
from collections.abc import Container, Iterator, Mapping
from contextlib import suppress
from itertools import islice
from types import CellType
from typing import Any

import torch

from gradviz.backends.torch.randomness import Restore
from gradviz.record.source.files import is_user_file
from gradviz.record.source.names import named_objects, without_partials

Binding = tuple[Any, Any]  # a dict or list and a key in it, or a cell and None
_MOST_BINDINGS = 1024  # so that a data set held as a list of tensors is not walked at every training step


def bindings_in_sight(function: Any, names: Mapping[str, object]) -> list[Binding]:
    """List the variables, items and attributes that the function can see and that hold a tensor."""
    return list(islice((place for place in _places(function, names) if _tensor_at(place) is not None), _MOST_BINDINGS))


def bindings_state(bindings: list[Binding]) -> Restore:
    """Return a function that binds each of these to the tensor that it holds now."""
    before = [(place, _tensor_at(place)) for place in bindings]

    def restore() -> None:
        for (table, key), tensor in before:
            now = _tensor_at((table, key))
            if tensor is None or now is None or now is tensor:
                continue
            if isinstance(table, CellType):
                table.cell_contents = tensor
            else:
                table[key] = tensor

    return restore


def bound_tensors(bindings: list[Binding]) -> list[int]:
    """List the ids of the tensors that these hold now."""
    return [id(_tensor_at(place)) for place in bindings]


def successors(bindings: list[Binding], before: list[int], weights: Container[int]) -> list[Any]:
    """List the tensors that have taken the place of these weights since `bound_tensors` gave `before`."""
    now = ((_tensor_at(place), old) for place, old in zip(bindings, before, strict=True) if old in weights)
    return [tensor for tensor, old in now if tensor is not None and id(tensor) != old]


def _places(function: Any, names: Mapping[str, object]) -> Iterator[Binding]:
    function = without_partials(function)
    function = inspect.unwrap(getattr(function, "__func__", function))
    if inspect.isfunction(function) and is_user_file(function.__code__.co_filename):
        yield from ((cell, None) for cell in function.__closure__ or ())
        yield from ((function.__globals__, name) for name in list(function.__globals__))
    objects = dict(named_objects([names]))
    owners = (_owner(name, objects) for name, found in objects.items() if issubclass(type(found), torch.Tensor))
    for owner in {id(owner): owner for owner in owners}.values():
        table = owner if isinstance(owner, dict | list) else getattr(owner, "__dict__", {})
        keys = range(len(table)) if isinstance(table, list) else table
        yield from ((table, key) for key in islice(keys, _MOST_BINDINGS))


def _owner(name: str, objects: Mapping[str, object]) -> Any:
    """Find the object that holds a named one: `trainer` for `trainer.weight`, `weights` for `weights['out']`."""
    return objects.get(name.rpartition("[" if name.endswith("]") else ".")[0])


def _tensor_at(place: Binding) -> Any:
    table, key = place
    with suppress(LookupError, ValueError):
        if isinstance(table, CellType):
            item = table.cell_contents
        else:
            item = table[key] if isinstance(table, list) else table.get(key)
        return item if issubclass(type(item), torch.Tensor) else None
    return None
