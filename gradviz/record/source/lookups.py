"""The values that a statement names, such as `loss`, `out.loss` or `out["loss"]`, found without running any code."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from gradviz.record.cpython.heap import attributes_of


class Lookup(NamedTuple):
    """A variable, and the attributes and fixed items that lead on from it."""

    name: str
    path: tuple[ast.Attribute | ast.Subscript, ...] = ()

    def value_among(self, variables: Mapping[str, object]) -> object:
        """Give the value, or None if it is not stored there. A property is not called, since it may fetch a batch."""
        value: Any = variables.get(self.name)
        for part in self.path:
            if isinstance(part, ast.Attribute):
                value = attributes_of(value).get(part.attr)
            else:
                value = _item_of(value, ast.literal_eval(part.slice))
        return value


def lookups_at(statements: Iterable[ast.stmt], line: int) -> list[Lookup]:
    """List the lookups in the simple statements that hold this line."""
    nested = (node for each in statements for node in ast.walk(each) if isinstance(node, ast.stmt))
    on_line = (each for each in nested if each.lineno <= line <= (each.end_lineno or 0) and not hasattr(each, "body"))
    return [lookup for each in on_line for node in ast.walk(each) if (lookup := _lookup_of(node))]


def _lookup_of(node: ast.AST) -> Lookup | None:
    match node:
        case ast.Name(name):
            return Lookup(name)
        case ast.Attribute(owner) | ast.Subscript(owner, ast.Constant()):
            start = _lookup_of(owner)
            return start and Lookup(start.name, (*start.path, node))
    return None


def _item_of(container: Any, key: object) -> object:
    if issubclass(type(container), dict):
        return dict.get(container, key)
    is_there = type(container) in (list, tuple) and type(key) is int and key < len(container)
    return container[key] if is_there else None
