"""Telling whether tensors have been written to, without copying them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from gradviz.backends.torch.copies import is_unchanged
from gradviz.backends.torch.shard_internals import local_part
from gradviz.backends.torch.watching.internals import versions_of

_PROBES = 256  # how many elements are sampled from a tensor


class WriteDetector:
    """A write through `.data` leaves the version counter alone, so with `is_probed` some elements are compared too."""

    def __init__(self, tensors: Sequence[Tensor] = (), is_probed: bool = False) -> None:
        self._tensors = dict(zip(map(id, tensors), tensors, strict=True))
        self._versions = dict(zip(map(id, tensors), versions_of(tensors), strict=True))
        probed = (each for each in tensors if each.layout is torch.strided) if is_probed else ()
        self._probes = {id(each): _probe(each).clone() for each in probed}

    def written(self, among: Iterable[Tensor] | None = None) -> list[Tensor]:
        """List the tensors that have changed, of those that it follows."""
        tensors = list(self._tensors.values()) if among is None else [t for t in among if id(t) in self._tensors]
        versions, probes = self._versions, self._probes
        return [
            each
            for each, version in zip(tensors, versions_of(tensors), strict=True)
            if version != versions[id(each)] or (id(each) in probes and not _is_as(each, probes[id(each)]))
        ]

    def drop(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            self._tensors.pop(id(tensor), None)


def _is_as(tensor: Tensor, probe: Tensor) -> bool:
    now = _probe(tensor)
    return now.dtype == probe.dtype and now.device == probe.device and is_unchanged(now, probe)


def _probe(tensor: Tensor) -> Tensor:
    """Sample evenly spaced elements."""
    tensor = local_part(tensor).detach()
    size = tensor.numel()
    if tensor.is_contiguous():
        return tensor.view(-1)[:: size // _PROBES | 1]
    return tensor[torch.unravel_index(torch.arange(0, size, size // _PROBES | 1, device=tensor.device), tensor.shape)]
