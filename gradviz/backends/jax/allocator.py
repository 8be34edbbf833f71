"""How XLA says that memory has run out, and how much it has used."""

from __future__ import annotations

import jax

from gradviz.record.allocator import Allocator


def _device_peak() -> int:
    return max(int((device.memory_stats() or {}).get("peak_bytes_in_use", 0)) for device in jax.local_devices())


# An op that is handed the result of a refused one reports that under another status.
ALLOCATOR = Allocator(r"\bRESOURCE_EXHAUSTED\b|\bOut of memory (allocating|while trying to allocate)\b", _device_peak)
