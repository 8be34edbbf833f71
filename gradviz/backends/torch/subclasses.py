"""Finding where a class's method is defined again, since a hook on the base alone misses those."""

from __future__ import annotations

from gradviz.record.cpython.heap import with_subclasses


def definers_of(base: type, method: str) -> list[type]:
    """List the base and those of its subclasses that have such a method of their own."""
    return [cls for cls in with_subclasses(base) if method in vars(cls)]
