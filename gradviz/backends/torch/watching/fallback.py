"""An older sound state of the weights and the optimizers, on the host, for a step that cannot be undone by itself."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gradviz.backends.torch.copies import host_copy
from gradviz.backends.torch.randomness import Restore
from gradviz.backends.torch.shard_internals import local_part
from gradviz.backends.torch.watching.attributes import modules_state
from gradviz.backends.torch.watching.inventory import Inventory
from gradviz.record.rehearsal.objects.contents import own_state
from gradviz.record.renewal import Renewal


class Fallback:
    """The copy that `Renewal` schedules. Call its methods inside `internals.unobserved`."""

    def __init__(self, inventory: Inventory) -> None:
        self.renewal = Renewal()
        self._inventory = inventory
        self._copies: dict[int, tuple[Any, Any]] = {}  # by a tensor's id: the tensor, and its copy
        self._restores: dict[int, Restore] = {}  # by the id of an optimizer, a scheduler or the modules' inventory

    def renew(self, step: int, tensors: Sequence[Tensor], spare: dict[int, Tensor]) -> None:
        """Copy these tensors and the inventory's objects. Memory that is used from `spare` is taken out of it."""
        tensors = list({id(each): each for each in tensors if each.layout is torch.strided}.values())
        size = sum(local_part(each).numel() * each.element_size() for each in tensors)
        is_on_host = all(each.is_cpu for each in tensors)
        if not self.renewal.renew(step, size, is_on_host, partial(self._copy, tensors, spare)):
            self._copies, self._restores = {}, {}

    def covers(self, things: Iterable[object]) -> bool:
        """Say whether it holds all these tensors and optimizers."""
        return all(id(each) in self._copies or id(each) in self._restores for each in things)

    def restore(self, drops_gradients: bool) -> None:
        """Go back to the copy. Whether a module is in training mode stays as it is."""
        modes = [(module, module.training) for module in self._inventory.modules]
        for restore in self._restores.values():
            restore()
        for module, is_training in modes:
            module.training = is_training
        for tensor, copy in self._copies.values():
            if (data := local_part(tensor).data).shape == copy.shape:
                with torch.inference_mode(data.is_inference()), torch.no_grad():
                    data.copy_(copy)
            if drops_gradients and tensor.is_leaf:
                tensor.grad = None

    def _copy(self, tensors: Sequence[Tensor], spare: dict[int, Tensor]) -> None:
        """Write into the last copy's memory where that fits, so that there are never two."""
        inventory = self._inventory
        earlier = {id(each): self._copies[id(each)][1] for each in tensors if id(each) in self._copies}
        self._copies = {}
        for tensor in tensors:
            data = local_part(tensor).data
            copy = (earlier if id(tensor) in earlier else spare).pop(id(tensor), None)
            fits = copy is not None and copy.is_cpu and (copy.shape, copy.dtype) == (data.shape, data.dtype)
            self._copies[id(tensor)] = tensor, copy.copy_(data) if fits else host_copy(data)
        self._restores = {id(inventory): modules_state(inventory.modules)}
        self._restores |= {
            id(each): own_state(each) for each in (*inventory.schedulers, *inventory.optimizers.values())
        }
