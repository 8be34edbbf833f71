"""Telling whether tensors have been written to, without copying them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from gradviz.backends.torch.copies import is_unchanged
from gradviz.backends.torch.shard_internals import local_part
from gradviz.backends.torch.watching.internals import versions_of
from gradviz.backends.torch.watching.inventory import Inventory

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


class WritesByHand:
    """Learns which tensors the steps write to outside an optimizer, so that later steps can copy them in advance."""

    def __init__(self, inventory: Inventory) -> None:
        self._inventory = inventory
        self._detector = WriteDetector()
        self._usual: set[int] = set()  # the ids of those that earlier steps wrote to
        self._new: set[int] = set()  # likewise of the running step

    def usual_among(self, tensors: Iterable[Tensor]) -> list[Tensor]:
        return [each for each in tensors if id(each) in self._usual] if self._usual else []

    def follow(self, tensors: Sequence[Tensor], is_probed: bool = False) -> None:
        """Look out for writes to these tensors, and no longer to any others."""
        self._detector = WriteDetector(tensors, is_probed)

    def drop(self, tensors: Iterable[Tensor]) -> None:
        self._detector.drop(tensors)

    def has_changed(self, tensor: Tensor) -> bool:
        return bool(self._detector.written([tensor]))

    def find(self, among: Iterable[Tensor] | None) -> list[Tensor]:
        """List the tensors that have been written to, each only once.

        The rest of such a tensor's model is learnt too, since a decay does not show in a bias of zeros.
        """
        written = self._detector.written(among)
        self._detector.drop(written)
        for tensor in written:
            if id(tensor) not in self._usual and id(tensor) not in self._new:
                owner = self._inventory.owner_of(tensor)
                self._new.update([id(tensor)], map(id, () if owner is None else owner.parameters()))
        return written

    def end_step(self, is_typical: bool) -> None:
        if is_typical:
            self._usual |= self._new
        self._new = set()

    def forget(self) -> None:
        self._usual = set()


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
