"""Finding where a class's method is defined again, since a hook on the base alone misses those."""

from __future__ import annotations

from typing import Any


def with_subclasses(*bases: type) -> list[type]:
    classes: dict[int, Any] = {}
    todo = list(bases)
    while todo:
        if id(cls := todo.pop()) not in classes:
            classes[id(cls)] = cls
            todo += type.__subclasses__(cls)
    return list(classes.values())


def definers_of(base: type, method: str) -> list[type]:
    """List the base and those of its subclasses that have such a method of their own."""
    return [cls for cls in with_subclasses(base) if method in vars(cls)]
