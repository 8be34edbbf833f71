"""Leaving no mark: `.grad`, flags, the tables of modules, optimizers, schedulers, scalers and random streams."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from gradviz.backends.torch import internals
from gradviz.backends.torch.calls import tensors_in
from gradviz.backends.torch.memory import Memories
from gradviz.backends.torch.randomness import Restore, devices_in_use, generator_state


class State:
    """For each object that the run may change, what puts it back. The contents of tensors are `Memories`' business."""

    def __init__(self) -> None:
        self.memories = Memories()
        self._kept: dict[object, tuple[Callable[[Any], Restore], Any, Restore]] = {}

    def keep(self, snapshot: Callable[[Any], Restore], owner: Any, key: object = None) -> bool:
        """True the first time."""
        key = (snapshot, id(owner) if key is None else key)
        if key in self._kept:
            return False
        with internals.unseen():
            self._kept[key] = (snapshot, owner, snapshot(owner))
        return True

    def keep_streams(self) -> None:
        for device in devices_in_use():
            self.keep_stream(device)

    def keep_stream(self, source: Any) -> None:
        self.keep(generator_state, source, None if isinstance(source, torch.Generator) else str(source))

    def keep_tensor(self, tensor: Any) -> None:
        """Its contents, and for a leaf also its `.grad`, `.data` and `requires_grad`."""
        if not torch.nn.parameter.is_lazy(tensor) and tensor.is_leaf and self.keep(leaf_state, tensor):
            self.memories.keep(self.memories.of(tensor), tensor)

    def keep_if_old(self, tensor: Any) -> None:
        """What the code does to a tensor that it has just made, before using it, is set-up, and stays."""
        if not self.memories.is_new(tensor):
            self.keep_tensor(tensor)

    def keep_module(self, module: Any) -> None:
        for tensor in (*module.parameters(), *module.buffers()):
            self.keep_tensor(internals.layers_of(tensor)[-1])

    def keep_entry(self, module: Any, name: str) -> None:
        """A parameter or buffer that is about to be replaced by another tensor."""
        for table in (getattr(module, table) for table in internals.MODULE_TABLES):
            if name in table and table[name] is not None and not self.memories.is_new(table[name]):
                self.keep(_entry, (table, name), (id(table), name))

    def keep_optimizer(self, optimizer: Any) -> None:
        if self.keep(optimizer_state, optimizer):
            for tensor in tensors_in([optimizer.param_groups, optimizer.state]):
                self.keep_tensor(tensor)

    def keep_attributes(self, owner: Any) -> None:
        if self.keep(attributes_state, owner):
            for tensor in tensors_in(vars(owner)):
                self.keep_tensor(tensor)

    def restore(self) -> None:
        with internals.unseen(), torch.no_grad():
            self.memories.restore()
            for _, _, restore in reversed(self._kept.values()):
                restore()

    def go_back_to(self, earlier: State) -> None:
        """Put everything as it was when the earlier run began, until `restore`."""
        for key, (snapshot, owner, _) in earlier._kept.items():
            self.keep(snapshot, owner, key[1])  # type: ignore[index]
        with internals.unseen(), torch.no_grad():
            self.memories.go_back_to(earlier.memories)
            for _, _, restore in reversed(earlier._kept.values()):
                restore()

    def clear(self) -> None:
        self._kept = {}
        self.memories.clear()


def leaf_state(tensor: Any) -> Restore:
    data, gradient, requires_grad = tensor.data, tensor.grad, tensor.requires_grad
    version = internals.version_of(tensor)

    def restore() -> None:
        if tensor.grad_fn is not None and internals.base_of(tensor) is None:  # a buffer that took up a history
            tensor.detach_()
        if tensor.dtype != data.dtype or tensor.device != data.device:  # moving a model is set-up
            return
        if internals.storage_key(tensor) and not tensor.is_meta and not tensor.is_set_to(data):
            tensor.data = data
        if tensor.is_leaf:
            if tensor.requires_grad != requires_grad:
                tensor.requires_grad = requires_grad
            tensor.grad = gradient
        internals.set_version(tensor, version)

    return restore


def _refill(table: Any, contents: dict[Any, Any]) -> None:
    table.clear()
    table.update(contents)


def _entry(place: tuple[Any, str]) -> Restore:
    table, name = place
    return partial(table.__setitem__, name, table[name])


def attributes_state(owner: Any) -> Restore:
    contents = _copied(vars(owner))
    return lambda: _refill(vars(owner), _copied(contents))


def _copied(table: dict[Any, Any]) -> dict[Any, Any]:
    """One level deep: L-BFGS appends to the lists in its state."""
    return {key: item.copy() if isinstance(item, list | dict) else item for key, item in table.items()}


def optimizer_state(optimizer: Any) -> Restore:
    groups = [(group, dict(group)) for group in optimizer.param_groups]
    state = {key: _copied(slots) if isinstance(slots, dict) else slots for key, slots in optimizer.state.items()}

    def restore() -> None:
        for group, contents in groups:
            _refill(group, contents)
        _refill(optimizer.state, {key: _copied(s) if isinstance(s, dict) else s for key, s in state.items()})

    return restore
