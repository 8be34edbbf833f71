"""Reading an attribute whose getter, written in C, leaks references to its result."""

from __future__ import annotations

import ctypes
import sys
from typing import Any


def read_without_leak(owner: object, name: str) -> Any:
    """Read an attribute, and take back what each read leaks. A second read measures that, so a sound getter is safe."""
    found = getattr(owner, name)
    if found is not None:
        before = sys.getrefcount(found)
        getattr(owner, name)
        for _ in range(2 * (sys.getrefcount(found) - before)):
            ctypes.pythonapi.Py_DecRef(ctypes.py_object(found))
    return found
