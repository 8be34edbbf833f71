"""The state from before one training step: copies of tensors, and functions that put everything else back."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from gradviz.backends.torch.copies import Parked, can_leave_device, host_copy, is_unchanged
from gradviz.backends.torch.randomness import Restore
from gradviz.backends.torch.shard_internals import local_part
from gradviz.backends.torch.state import put_leaf_back
from gradviz.backends.torch.watching import internals
from gradviz.backends.torch.watching.room import Room

_HOST = torch.device("cpu")


def has_elements(tensor: Tensor) -> bool:
    return tensor is not None and not torch.nn.parameter.is_lazy(tensor) and not (tensor.is_meta or tensor.is_nested)


class Snapshot:
    """The saved state of one training step. Call its methods inside `internals.unobserved`."""

    def __init__(self, earlier: Snapshot | None, room: Room) -> None:
        self.copies: dict[int, tuple[Any, Any]] = {}  # by a tensor's id: its data, and the copy
        self._leaves: dict[int, tuple[Any, ...]] = {}  # by id: the arguments of `put_leaf_back`
        self._room = room
        self._parked: dict[int, tuple[Any, Parked]] = {}  # by id: the leaf, and its `.grad`
        self._restores: dict[object, Restore] = {}
        self._held: list[object] = []  # so that no id in a key is used again
        # Writing into the last step's copies is many times faster than getting new memory.
        self.spare = {key: copy for key, (_, copy) in earlier.copies.items()} if earlier else {}

    def keep(self, state: Callable[[Any], Restore], owner: Any) -> None:
        """Save an object's state, once. `state(owner)` returns the function that puts it back."""
        if (state, id(owner)) not in self._restores:
            self._restores[state, id(owner)] = state(owner)
            self._held.append(owner)

    def keep_leaves(self, tensors: Iterable[Tensor]) -> None:
        """Save each leaf's `.data`, `.grad` and flags, but not its elements.

        The `.grad` is held weakly, so that `zero_grad` still frees its memory unless it has been copied.
        """
        leaves = self._leaves
        new = [tensor for tensor in tensors if id(tensor) not in leaves and tensor.is_leaf]
        for each, version in zip(new, internals.versions_of(new), strict=True):
            gradient = _no_gradient if each.grad is None else weakref.ref(each.grad)
            leaves[id(each)] = each, each.data, each.requires_grad, version, gradient

    def gradients(self) -> Iterator[tuple[Any, Any]]:
        """Yield each leaf with the `.grad` that it had, if that tensor is still alive."""
        return ((kept[0], gradient) for kept in self._leaves.values() if (gradient := kept[4]()) is not None)

    def copy(self, tensors: Iterable[Tensor]) -> None:
        """Save the elements of the tensors that have no copy yet: on their device if it has room, else on the host."""
        targets, sources = [], []
        for tensor in tensors:
            if id(tensor) in self.copies:
                continue
            data = local_part(tensor).data if tensor.layout is torch.strided else tensor
            spare = self.spare.pop(id(tensor), None)
            place = _HOST if can_leave_device(data) and not self._room.take(data) else data.device
            if spare is None or data.layout is not torch.strided or _form(spare, spare.device) != _form(data, place):
                spare = data.clone() if place == data.device else host_copy(data)
            elif place == data.device:
                targets.append(spare)
                sources.append(data)
            else:
                spare.copy_(data)
            self.copies[id(tensor)] = data, spare
            self._held.append(tensor)
        internals.copy_all(targets, sources)

    def copy_gradients(self, pairs: Iterable[tuple[Any, Any]]) -> None:
        """Save these leaves' gradients. Where the device has no room, `zero_grad` can still free them."""
        new = [(leaf, grad) for leaf, grad in pairs if id(leaf) not in self._parked and id(grad) not in self.copies]
        movable = [(leaf, grad) for leaf, grad in new if Parked.is_possible(grad)]
        size = sum(grad.nbytes for _, grad in movable)
        if not all(self._room.has_space_for(size, device) for device in {grad.device for _, grad in movable}):
            self._parked |= {id(leaf): (leaf, Parked(grad)) for leaf, grad in movable}
        self.copy(grad for leaf, grad in new if id(leaf) not in self._parked)

    def restore(self) -> None:
        for data, copy in self.copies.values():
            if data.layout is not torch.strided or not is_unchanged(data, copy):
                with torch.inference_mode(data.is_inference()), torch.no_grad():
                    data.copy_(copy)
        for restore in reversed(self._restores.values()):
            restore()
        gradients = list(self.gradients())
        for leaf, data, requires_grad, version, _ in self._leaves.values():
            put_leaf_back(leaf, data, requires_grad, version, _no_gradient)
        for leaf, parked in self._parked.values():
            with suppress(torch.OutOfMemoryError):  # it is then None, as if it had not been copied
                gradients.append((leaf, parked.bring_back()))
                gradients[-1][1].data.copy_(parked.copy)
        for leaf, gradient in gradients:
            if (leaf.shape, leaf.dtype, leaf.device) == (gradient.shape, gradient.dtype, gradient.device):
                leaf.grad = gradient

    def let_go(self) -> None:
        """Drop all references to the user's objects. The next snapshot reuses the memory of the copies."""
        self.copies = {key: (None, copy) for key, (_, copy) in self.copies.items()}
        self._leaves = {}
        self._parked = {}
        self._restores = {}
        self.spare = {}
        self._held = []


def _no_gradient() -> None:
    return None


def _form(tensor: Tensor, place: Any) -> tuple[object, ...]:
    return tensor.shape, tensor.dtype, tensor.layout, place
