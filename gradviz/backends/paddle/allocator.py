"""How Paddle says that memory has run out, and how much it has used."""

from __future__ import annotations

import paddle

from gradviz.record.allocator import Allocator


def _device_peak() -> int:
    return 0 if paddle.device.get_device() == "cpu" else int(paddle.device.max_memory_allocated())


# Paddle raises `MemoryError`, but its executors and its backward engine pass that on under other types.
ALLOCATOR = Allocator(r"\bFail to alloc memory of\b|\bOut of memory error on\b", _device_peak)
