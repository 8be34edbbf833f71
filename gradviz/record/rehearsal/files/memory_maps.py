"""Memory maps that were open before the check, such as an `np.memmap`. A write to one passes no call on a file."""

from __future__ import annotations

import mmap
from collections.abc import Collection
from contextlib import suppress

from gradviz.record.cpython.mappings import Mapping, made_private, mappings_of, written_among
from gradviz.record.cpython.patches import Patches
from gradviz.record.rehearsal.files.access import Access


def hold_back_maps(patches: Patches, access: Access, maps: Collection[mmap.mmap]) -> None:
    """Keep what is written to these maps from their files. Shared memory is left, since a worker may wait for it."""

    held: list[Mapping] = []
    for mapping in mappings_of(maps):
        if not mapping.path.startswith("/dev/"):
            with suppress(OSError):  # a sample of the array then tells of a change
                patches.enter_context(made_private(mapping))
                held.append(mapping)
    patches.callback(_note_writes, access, held)


def _note_writes(access: Access, held: list[Mapping]) -> None:
    for mapping in written_among(held):
        access.hold_back(mapping.path)
