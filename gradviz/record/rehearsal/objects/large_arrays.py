"""Copies of large NumPy arrays, such as a data set or a replay buffer. They lie on the disk, and so take no memory."""

from __future__ import annotations

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from typing import IO, Any

import numpy as np

_MOST_BYTES = 2**31  # every check pays for writing and reading them
_SHARE_OF_FREE_SPACE = 0.25  # the stand-ins of files need room too
_BLOCK = 2**18  # bytes, which stay in the processor's cache while they are compared


class LargeArrays:
    """Keeps arrays in one file without a name, which the system removes also if the process is killed."""

    def __init__(self) -> None:
        self._file: IO[bytes] | None = None
        self._room = _MOST_BYTES
        self._kept: list[tuple[Any, int]] = []  # each with the position of its copy

    def keep(self, array: Any) -> None:
        """Copy the array, if there is room for it."""
        with suppress(OSError):
            if self._file is None:
                free = shutil.disk_usage(tempfile.gettempdir()).free
                self._room = min(self._room, int(free * _SHARE_OF_FREE_SPACE))
                self._file = tempfile.TemporaryFile()  # noqa: SIM115
            if array.nbytes > self._room:
                return
            self._room -= array.nbytes
            view, start = _in_memory_order(array), self._file.tell()
            self._file.writelines(block.tobytes() for block in _blocks_of(view))
            self._file.flush()
            self._kept.append((view, start))

    def restore(self) -> None:
        """Write back the blocks that have changed, and drop the copies."""
        file, kept, self._file, self._kept = self._file, self._kept, None, []
        if file is None:
            return
        with suppress(OSError), file:
            for view, start in kept:
                file.seek(start)
                for block in _blocks_of(view):
                    if (before := file.read(block.nbytes)) != block.tobytes():
                        block[...] = np.frombuffer(before, block.dtype).reshape(block.shape)


def _in_memory_order(array: Any) -> Any:
    """Give a plain view with the longest strides first, so that a transposed array is read as fast as any other."""
    return np.asarray(array).transpose(np.argsort([-abs(stride) for stride in array.strides]))


def _blocks_of(view: Any) -> Iterator[Any]:
    """Cut an array into views of about `_BLOCK` bytes."""
    if not view.ndim:
        yield view
    elif rows := _BLOCK * len(view) // view.nbytes:
        yield from (view[start : start + rows] for start in range(0, len(view), rows))
    else:
        for index in range(len(view)):
            yield from _blocks_of(view[index, ...])
