"""What the rehearsal cannot see of PyTorch: tensors, random streams, and the objects that the run makes and uses."""

from __future__ import annotations

from collections.abc import Callable, Container
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gradviz.backends.torch import internals
from gradviz.backends.torch.copies import Parked
from gradviz.backends.torch.forward.calls import tensors_in
from gradviz.backends.torch.forward.memory import Memories
from gradviz.backends.torch.randomness import Restore, generator_state, streams_state
from gradviz.backends.torch.shard_internals import is_dtensor
from gradviz.record.rehearsal.objects.contents import keep_mapping, own_state


class State:
    """For each object that the run may change, a function that puts it back. `Memories` has the tensors' contents."""

    def __init__(self) -> None:
        self.memories = Memories()
        self.has_lost_gradients = False  # the device had no room to take them back
        self._kept: dict[tuple[object, object], tuple[Callable[[Any], Restore], Any, Restore]] = {}
        self._first_data: list[tuple[Any, Any]] = []  # each leaf with its `.data`, which `model.to(...)` replaces

    def keep(self, snapshot: Callable[[Any], Restore], owner: Any, key: object = None) -> bool:
        """Save an object's state unless that has been done, and say whether it was saved now."""
        entry = (snapshot, id(owner) if key is None else key)
        if entry in self._kept:
            return False
        with internals.unseen():
            self._kept[entry] = (snapshot, owner, snapshot(owner))
        return True

    def keep_streams(self) -> None:
        self.keep(streams_state, None)

    def keep_stream(self, source: Any) -> None:
        self.keep(generator_state, source, None if isinstance(source, torch.Generator) else str(source))

    def keep_tensor(self, tensor: Tensor) -> None:
        """Save a leaf's contents, `.grad`, `.data` and `requires_grad`."""
        if not torch.nn.parameter.is_lazy(tensor) and tensor.is_leaf and self.keep(leaf_state, tensor):
            with internals.unseen():
                self._first_data.append((tensor, tensor.data))
            self.memories.keep(self.memories.of(tensor), tensor)

    def keep_if_old(self, tensor: Tensor) -> None:
        """Save a tensor from before the run. What the code does to a new one before using it is set-up, and stays."""
        if not self.memories.is_new(tensor):
            self.keep_tensor(tensor)

    def keep_module(self, module: Any) -> None:
        """Save a module's parameters and buffers, and its tables of them, in which the code may put other tensors."""
        for inner in module.modules():
            for name in internals.MODULE_TABLES:
                if isinstance(table := getattr(inner, name), dict) and table:
                    self.keep(keep_mapping, table)
        for tensor in (*module.parameters(), *module.buffers()):
            self.keep_tensor(internals.layers_of(tensor)[-1])

    def keep_object(self, owner: Any) -> None:
        """Save an optimizer, a scheduler or a scaler, with its tensors. One that the run has made ends up as new."""
        if self.keep(own_state, owner):
            for tensor in tensors_in(vars(owner)):
                self.keep_tensor(tensor)

    def move_back(self, old_objects: Container[object]) -> None:
        """Undo `model.to(...)` on these tensors. On a model that the run has made, it is set-up, and stays."""
        with internals.unseen():
            for tensor, data in self._first_data:
                if tensor in old_objects and _is_moved(tensor, data):
                    tensor.grad = None
                    tensor.data = data

    def restore(self) -> None:
        with internals.unseen(), torch.no_grad():
            self.memories.restore()
            for _, _, restore in reversed(self._kept.values()):
                try:
                    restore()
                except torch.OutOfMemoryError:  # only a parked gradient needs memory, and the rest must not suffer
                    self.has_lost_gradients = True

    def go_back_to(self, earlier: State, old_objects: Container[object]) -> None:
        """Put everything as it was when the earlier run began, until `restore`."""
        for key, (snapshot, owner, _) in earlier._kept.items():
            self.keep(snapshot, owner, key[1])
        with internals.unseen(), torch.no_grad():
            self._first_data += [(tensor, tensor.data) for tensor, _ in earlier._first_data]
            earlier.move_back(old_objects)
            self.memories.go_back_to(earlier.memories)
            for _, _, restore in reversed(earlier._kept.values()):
                restore()

    def clear(self) -> None:
        self._kept = {}
        self._first_data = []
        self.memories.clear()


def leaf_state(tensor: Tensor) -> Restore:
    """Return a function that puts back a leaf's `.data`, `.grad`, flag and version counter, but not its elements."""
    gradient = _kept_gradient(tensor.grad)
    return partial(put_leaf_back, tensor, tensor.data, tensor.requires_grad, internals.version_of(tensor), gradient)


def put_leaf_back(
    tensor: Tensor, data: Tensor, requires_grad: bool, version: int | None, gradient: Callable[[], Tensor | None]
) -> None:
    """Give a leaf these again, unless it has been moved to another dtype or device."""
    if tensor.grad_fn is not None and internals.base_of(tensor) is None:  # a buffer that the run gave a graph
        tensor.detach_()
    if _is_moved(tensor, data):
        return
    if internals.storage_key(tensor) and not (tensor.is_meta or is_dtensor(tensor)) and not tensor.is_set_to(data):
        tensor.data = data
    internals.set_version(tensor, version)
    if tensor.is_leaf:
        if tensor.requires_grad != requires_grad:
            tensor.requires_grad = requires_grad
        tensor.grad = None  # which makes room for the old one
        tensor.grad = gradient()


def _kept_gradient(gradient: Tensor | None) -> Callable[[], Tensor | None]:
    """Return a function that gives this `.grad` back. On a device, it does not keep `zero_grad` from freeing it."""
    if gradient is None:
        return lambda: None
    if Parked.is_possible(gradient):
        return Parked(gradient).bring_back
    data = gradient.data

    def give_back() -> Tensor:
        if _is_moved(gradient, data):
            gradient.data = data
        return gradient

    return give_back


def _is_moved(tensor: Tensor, data: Tensor) -> bool:
    return bool(tensor.dtype != data.dtype or tensor.device != data.device)
