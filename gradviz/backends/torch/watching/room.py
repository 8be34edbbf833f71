"""Deciding which of a training step's copies may stay on a device, where making them is many times faster."""

from __future__ import annotations

from collections import Counter
from typing import Any

import torch
from torch import Tensor

_ALWAYS = 2**20  # bytes; so that a few statistics do not make the step wait for the device
_IF_UNKNOWN = 2**25  # bytes, on a device that does not tell how full it is
_SHARE_OF_SPARE = 4  # later batches may be larger than the first ones
_UPDATES_TO_PEAK = 2  # the first makes the optimizer's state, and the second step is the first to run beside it


class Room:
    """The memory that copies may take on each device: next to none until the training's own peak is known."""

    def __init__(self) -> None:
        self._updates = 0
        self._allowed: dict[Any, int] = {}
        self._taken: Counter[Any] = Counter()

    def end_step(self, has_updated: bool) -> None:
        """Free the space for the next step, which writes its copies into the same memory."""
        self._updates += has_updated
        self._taken.clear()

    def has_space_for(self, size: int, device: Any) -> bool:
        needed = self._taken[device] + size
        if needed > _ALWAYS and device not in self._allowed and self._updates >= _UPDATES_TO_PEAK:
            self._allowed[device] = _allowance(device)
        return bool(needed <= max(_ALWAYS, self._allowed.get(device, 0)))

    def take(self, tensor: Tensor) -> bool:
        """Claim the space for a copy of the tensor, or say that there is none."""
        if has_space := self.has_space_for(tensor.nbytes, tensor.device):
            self._taken[tensor.device] += tensor.nbytes
        return has_space


def _allowance(device: Any) -> int:
    """Give a share of the memory that neither the training at its peak nor another process uses."""
    try:
        module = torch.get_device_module(device)
        free, total = module.mem_get_info(device)
        return int(min(free, total - module.max_memory_reserved(device)) // _SHARE_OF_SPARE)
    except (AttributeError, RuntimeError):
        return _IF_UNKNOWN
