"""The allocators that a run may meet. A backend whose framework has one describes it in its `allocator.py`."""

from __future__ import annotations

from importlib import import_module
from importlib.util import find_spec

from gradviz.backends import supported_frameworks
from gradviz.record.allocator import PYTHON_ALLOCATOR, Allocator
from gradviz.record.failures import describe


def imported_allocators() -> list[Allocator]:
    """List those of the frameworks that the user has imported, and Python's."""
    modules = (f"{__package__}.{framework}.allocator" for framework in supported_frameworks())
    return [*(import_module(name).ALLOCATOR for name in modules if find_spec(name)), PYTHON_ALLOCATOR]


def is_out_of_memory(error: BaseException) -> bool:
    """Say whether one of these allocators has refused memory with this exception."""
    return any(allocator.has_refused(describe(error)) for allocator in imported_allocators())
