"""An older sound state of the weights and the optimizers, on the host, for a step that cannot be undone by itself."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gradviz.backends.torch.copies import host_copy
from gradviz.backends.torch.forward.calls import tensors_in
from gradviz.backends.torch.forward.updates import parameters_of
from gradviz.backends.torch.randomness import Restore
from gradviz.backends.torch.shard_internals import local_part
from gradviz.backends.torch.watching.attributes import modules_state
from gradviz.backends.torch.watching.internals import versions_of
from gradviz.backends.torch.watching.inventory import Inventory
from gradviz.backends.torch.watching.snapshot import has_elements
from gradviz.backends.torch.watching.writes import WriteDetector
from gradviz.record.rehearsal.objects.contents import own_state
from gradviz.record.renewal import Renewal

Slots = Callable[[], Iterable[Any]]  # lists the tensors of an optimizer's state
_LARGEST_FROZEN = 2**28  # bytes


class Fallback:
    """The copy that `Renewal` schedules. Call its methods inside `internals.unobserved`."""

    def __init__(self, inventory: Inventory, renewal: Renewal) -> None:
        self._renewal = renewal
        self._inventory = inventory
        self._copies: dict[int, tuple[Any, Any]] = {}  # by a tensor's id: the tensor, and its copy
        self._restores: dict[int, Restore] = {}  # by the id of an optimizer, a scheduler or the modules' inventory
        self._updates: dict[int, tuple[Sequence[Tensor], Slots]] = {}  # of the running step, by the optimizer's id
        self._last_updates: dict[int, tuple[Sequence[Tensor], Slots]] = {}  # of the last step that had any
        self._trained: list[Tensor] = []  # the weights of those updates
        self._versions: list[int | None] = []  # with which the last training step left them
        self._is_written = False  # they were written before the running step
        self._frozen = WriteDetector()  # follows a large frozen model from one renewal to the next

    def note_update(self, optimizer: Any, weights: Sequence[Tensor], slots: Slots) -> None:
        """Remember what an optimizer is about to write, for the next renewal."""
        self._updates[id(optimizer)] = weights, slots

    def end_step(self) -> None:
        """Note the versions with which a training step has left the weights."""
        if self._updates:
            self._last_updates, self._updates = self._updates, {}
            self._trained = [weight for weights, _ in self._last_updates.values() for weight in weights]
        self._versions = versions_of(self._trained)

    def was_overtaken(self) -> bool:
        """Say whether the weights were written since the last training step, as by loading a checkpoint.

        Writes after every step do not count, since they are part of the training.
        """
        was_written, self._is_written = self._is_written, versions_of(self._trained) != self._versions
        if is_overtaken := self._is_written and not was_written:
            self._frozen = WriteDetector()
        return is_overtaken

    def renew(self, step: int, weights: Sequence[Tensor], others: Sequence[Tensor], spare: dict[int, Tensor]) -> None:
        """Copy the weights, the other tensors and the optimizers. The memory of `spare` may be taken for that."""
        inventory = self._inventory
        tensors = [*others, *(each for each in weights if each.requires_grad)]
        tensors += self._worth_copying([each for each in weights if not each.requires_grad])
        for optimizer in (each for each in inventory.optimizers.values() if hasattr(each, "param_groups")):
            tensors += [each for each in parameters_of(optimizer) if each.requires_grad]
            tensors += tensors_in([optimizer.state, [group.get("lr") for group in optimizer.param_groups]])
        for own, slots in self._last_updates.values():  # the inventory has no optimizer of Keras's
            tensors += [*(each for each in own if each.requires_grad), *slots()]
        tensors = list({id(t): t for t in tensors if has_elements(t) and t.layout is torch.strided}.values())
        size = sum(local_part(each).numel() * each.element_size() for each in tensors)
        is_on_host = all(each.is_cpu for each in tensors)
        if not self._renewal.renew(step, size, is_on_host, partial(self._copy, tensors, spare)):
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

    def _worth_copying(self, frozen: list[Tensor]) -> list[Tensor]:
        """Leave out a large frozen model that stands still: an adapter's base, but no moving average."""
        if sum(each.numel() * each.element_size() for each in frozen) <= _LARGEST_FROZEN:
            return frozen
        written, self._frozen = self._frozen.written(frozen), WriteDetector(frozen, is_probed=True)
        return written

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
