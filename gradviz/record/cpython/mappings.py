"""Making a memory map of a file private for a while, at the same address, so that every view of it follows."""

from __future__ import annotations

import ctypes
import mmap
import os
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

import numpy as np

# Linux's flags MAP_PRIVATE, MAP_FIXED and MAP_NORESERVE. Without the last, a file larger than the memory is refused.
_PRIVATELY = 0x2 | 0x10 | 0x4000
_MAY_MOVE, _TO_ADDRESS = 1, 2  # of `mremap`
_SHARED_FILE = re.compile(r"^(\w+)-(\w+) rw-s (\w+) \S+ (\d+) +(/.*)", re.MULTILINE)
_OWN_PAGES = re.compile(r"^(\w+)-(\w+) .*?^Anonymous: +(\d+).*?^Swap: +(\d+)", re.MULTILINE | re.DOTALL)


class Mapping(NamedTuple):
    """A map, and where it lies in memory and in its file."""

    memory: mmap.mmap
    start: int
    path: str
    offset: int


def mappings_of(maps: Collection[mmap.mmap]) -> Iterator[Mapping]:
    """Find the maps that write to a file which still has its name. Only Linux tells."""
    rows = _SHARED_FILE.findall(_table("maps")) if maps else []
    regions = [(int(first, 16), int(end, 16), int(at, 16), int(inode), path) for first, end, at, inode, path in rows]
    for memory in maps:
        with suppress(OSError, ValueError):  # deleted, or closed
            start = np.frombuffer(memory, np.uint8).ctypes.data
            for first, end, offset, inode, path in regions:
                if first <= start < end and os.stat(path).st_ino == inode:
                    yield Mapping(memory, start, path, offset + start - first)


@contextmanager
def made_private(mapping: Mapping) -> Iterator[None]:
    """Let writes to the map go to pages of this process, and drop those afterwards.

    A twin of the shared map waits at another address, so the way back needs neither the file's name nor a descriptor.
    """
    memory, start, path, offset = mapping
    with memoryview(memory):  # so that it cannot be closed, and its address given to something else
        length = len(memory)
        twin = _call("mremap", start, 0, length, _MAY_MOVE)
        try:
            with open(path, "rb", buffering=0) as file:
                _call("mmap", start, length, mmap.PROT_READ | mmap.PROT_WRITE, _PRIVATELY, file.fileno(), offset)
            yield
        finally:
            _call("mremap", twin, length, length, _MAY_MOVE | _TO_ADDRESS, start)


def written_among(mappings: Collection[Mapping]) -> list[Mapping]:
    """Find the private maps that have pages of their own."""
    rows = _OWN_PAGES.findall(_table("smaps")) if mappings else []
    written = [range(int(first, 16), int(end, 16)) for first, end, held, swapped in rows if int(held) + int(swapped)]
    return [mapping for mapping in mappings if any(mapping.start in region for region in written)]


def _table(name: str) -> str:
    try:
        with open(f"/proc/self/{name}", "rb") as file:
            return os.fsdecode(file.read())
    except OSError:
        return ""


def _call(name: str, *arguments: int) -> int:
    """Call a function of the C library that gives an address."""
    function = getattr(ctypes.CDLL(None, use_errno=True), name)
    function.restype = ctypes.c_long
    if (address := int(function(*map(ctypes.c_long, arguments)))) == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return address
