"""Copies for putting back. They live on the host, since a device that trains has little memory to spare."""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch import Tensor

from gradviz.backends.torch import internals

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}  # by width in bytes


def can_leave_device(item: Any) -> bool:
    """Say whether a storage or a tensor is on a device, and a copy on the host holds all there is to it."""
    if isinstance(item, Tensor):
        is_plain = type(item) is Tensor and item.layout is torch.strided and not (item.is_nested or item.is_quantized)
        return is_plain and not (item.is_cpu or item.is_meta)
    return item.device.type not in ("cpu", "meta")


def host_copy(item: Any) -> Any:
    """Copy a storage or a tensor to the host. A sparse tensor or a wrapper is copied where it is."""
    return item.cpu() if can_leave_device(item) else item.clone()


def write_back(storage: Any, copy: Any) -> None:
    """Give a storage the bytes of its copy.

    The host's memory is compared first, since it may map a file. A device's is written faster than it is compared.
    """
    if storage.nbytes() != copy.nbytes():
        storage.resize_(copy.nbytes())
    if storage.device != copy.device or not torch.equal(_words(storage), _words(copy)):
        storage.copy_(copy)


def is_unchanged(tensor: Tensor, copy: Tensor) -> bool:
    """Compare bit by bit, so that a NaN equals itself and 0 differs from -0."""
    return bool(torch.equal(_bits(tensor if tensor.device == copy.device else tensor.cpu()), _bits(copy)))


class Parked:
    """A device's tensor, kept on the host only, so that the code can free its memory, as `zero_grad` does."""

    __slots__ = ("_device", "_storage", "_tensor", "copy")

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = weakref.ref(tensor)
        self._storage = weakref.ref(tensor.untyped_storage())
        self._device = tensor.device
        self.copy = tensor.cpu()

    @staticmethod
    def is_possible(tensor: Tensor) -> bool:
        """Say whether a new tensor could take this one's place: it has no graph, and is no part of a larger one."""
        if not can_leave_device(tensor) or tensor.requires_grad or internals.base_of(tensor) is not None:
            return False
        return bool(tensor.nbytes == tensor.untyped_storage().nbytes())

    def bring_back(self) -> Tensor:
        """Return the tensor, or a new one with the old elements if its memory was freed. Nothing is overwritten."""
        tensor, storage, copy = self._tensor(), self._storage(), self.copy
        if storage is None:
            return copy.to(self._device)
        if tensor is not None and tensor.untyped_storage() is storage:
            return tensor
        return copy.new_empty(0, device=self._device).set_(storage, 0, copy.shape, copy.stride())


def _words(storage: Any) -> Tensor:
    dtype = torch.uint8 if storage.nbytes() % 8 else torch.int64
    return torch.empty(0, dtype=dtype, device=storage.device).set_(storage)


def _bits(tensor: Tensor) -> Tensor:
    if type(tensor) is not Tensor:
        return tensor
    real = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor.resolve_neg()
    return real.view(_INTEGERS[real.element_size()]) if real.is_floating_point() else real
