"""Reading and writing the variables of a running function.

Before Python 3.13 `f_locals` is a copy that stays with the frame, and writing to it has no effect by itself.
"""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from inspect import CO_OPTIMIZED
from types import CellType, FrameType
from typing import Any


def read_variables(frame: FrameType, passing: Iterable[str] = ()) -> dict[str, Any]:
    """Copy the frame's variables. The frame's own copy is left without `passing`, lest it keep their values alive."""
    own = frame.f_locals
    variables = dict(own)
    if sys.version_info < (3, 13) and frame.f_code.co_flags & CO_OPTIMIZED:
        _take_over_copy(frame)  # now, or else Python would do it after a trace function, and unbind what is missing
        for name in passing:
            own.pop(name, None)
    return variables


def write_variables(frame: FrameType, values: Mapping[str, object]) -> None:
    own = frame.f_locals
    for name, value in values.items():
        own[name] = value
    if sys.version_info < (3, 13):
        _take_over_copy(frame)


def contents_of(cell: CellType) -> object:
    """Give the value of a closure's variable, or None if it is not bound."""
    with suppress(ValueError):
        return cell.cell_contents
    return None


def _take_over_copy(frame: FrameType) -> None:
    ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))
