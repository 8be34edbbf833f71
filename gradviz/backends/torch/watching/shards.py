"""`watch` under FSDP2 and DTensor, where each worker has only its share of the weights and of their gradients."""

from __future__ import annotations

import math
import secrets
from collections.abc import Iterable, Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gradviz.backends.torch import shard_internals
from gradviz.backends.torch.forward.modules import named_parameters
from gradviz.backends.torch.measure import on_host
from gradviz.backends.torch.shard_internals import is_dtensor
from gradviz.backends.torch.watching.internals import unobserved
from gradviz.backends.torch.watching.norms import NormReader, Pairs
from gradviz.backends.torch.watching.replicas import Workers
from gradviz.backends.torch.watching.undo import Backup
from gradviz.trace.stats import Array, norm_of

PATIENCE = timedelta(seconds=30)  # for the other workers' passes to raise too
_NO_SHARE = -1.0  # in place of a norm
_RAISED_ALONE = (
    "The other workers' backward passes did not raise, and may be waiting for this worker's shards, so gradviz undid "
    "the step on this worker and could not check it. Run `gradviz.check` on all workers to locate the error."
)


class Shards:
    """FSDP's part in one training step. A pass ends at its gathered copies, and not at the user's parameters."""

    def __init__(self, modules: Sequence[Any], backup: Backup) -> None:
        self._groups = []
        for state in shard_internals.fsdp_states(modules):
            backup.keep(shard_internals.fsdp_state, state, ())
            self._groups += shard_internals.groups_of(state)

    def parameters_for(self, leaves: list[Tensor]) -> list[Tensor]:
        """Replace the copies among a pass's leaves by their parameters."""
        if not self._groups:
            return leaves
        for group in self._groups:
            shard_internals.copies_in(group)
        return list(map(shard_internals.shard_of, leaves))

    def gradients_of(self, weights: Iterable[Tensor]) -> Pairs:
        """Pair each weight with its gradient, which waits in FSDP while the reduction is switched off."""
        waiting = {key: each for group in self._groups for key, each in shard_internals.unreduced(group).items()}
        return [(weight, waiting.get(id(weight), weight.grad)) for weight in weights]


class MeshWorkers(Workers):
    """The `Team` of processes in a device mesh."""

    def __init__(self, mesh: Any) -> None:
        shard_internals.require()
        super().__init__(mesh.get_all_groups(), torch.device(mesh.device_type))
        self._size = mesh.size()
        self._name = self.gather(np.array([secrets.randbits(31)], np.int32))[0, 0]

    @classmethod
    def of(cls, weights: Iterable[Tensor]) -> MeshWorkers | None:
        """Give the workers of the largest mesh that these weights lie on. None if there is only this one."""
        meshes = (weight.device_mesh for weight in weights if is_dtensor(weight))
        mesh = max(meshes, key=lambda each: each.size(), default=None)
        return cls(mesh) if mesh is not None and mesh.size() > 1 else None

    def have_all_raised(self, error: Exception) -> bool:
        """Say, after a pass has raised, whether it has on every worker. If not, the error gets a note.

        A worker whose pass goes on waits in one of FSDP's collectives, which a vote would get mixed up with. So this
        goes through the store, where the first worker to know the outcome writes it for all.
        """
        store, key = shard_internals.default_store(), f"gradviz/{self._name}/{self.gathers}"
        if store.add(f"{key}/raised", 1) == self._size:
            store.compare_set(key, "", "all")
        with suppress(RuntimeError):  # its way of saying that the time is up
            store.wait([key], PATIENCE)
        if store.compare_set(key, "", "some") == b"all":
            return True
        error.add_note(_RAISED_ALONE)
        return False

    def make_whole(self, reader: NormReader, pairs: Pairs, models: Iterable[Any], scale: Any) -> None:
        """Turn the norms of this worker's shares into those of whole gradients. All workers must call it.

        `pairs` are what the reader has just measured, and `scale` is the loss scale, if there is one.
        """
        reader.read()
        gradients = {id(weight): each for weight, each in pairs if is_dtensor(each) and id(weight) in reader.norms}
        weights = [weight for model in models for _, weight in named_parameters(model) if is_dtensor(weight)]
        own = [reader.norms[id(weight)][1] if id(weight) in gradients else _NO_SHARE for weight in weights]
        rows = self.gather(np.array(own, np.float64).view(np.int32)).view(np.float64)
        for weight, shares in zip(weights, rows.T, strict=True):
            if _NO_SHARE not in shares:
                reader.norms[id(weight)] = weight, _whole_norm(gradients[id(weight)], shares, scale)


def _whole_norm(gradient: Any, shares: Array, scale: Any) -> float:
    """Compute a gradient's norm from those of all workers' shares, unless these are terms of a sum."""
    if any(placement.is_partial() for placement in gradient.placements):
        with unobserved():
            return norm_of(on_host(gradient.full_tensor())) / float(1.0 if scale is None else scale)
    sizes = zip(gradient.device_mesh.shape, gradient.placements, strict=True)
    different = math.prod(size for size, placement in sizes if not placement.is_replicate())
    return math.hypot(*shares) * math.sqrt(different / len(shares))
