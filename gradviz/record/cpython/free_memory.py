"""Handing freed memory back to the system."""

from __future__ import annotations

import ctypes
import sys

_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


def return_free_memory() -> None:
    """Have glibc give up the pages of its freed blocks. Other allocators do so by themselves.

    The log's small objects settle between the blocks of freed tensors, and the next aligned tensor of the same size no
    longer fits there. So the process would grow as if the tensors had been kept.
    """
    if _malloc_trim is not None:
        _malloc_trim(ctypes.c_size_t(0))
