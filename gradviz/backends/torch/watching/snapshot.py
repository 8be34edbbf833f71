"""The state from before one training step: copies of tensors, and functions that put everything else back."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gradviz.backends.torch.copies import Parked, can_leave_device, host_copy, is_unchanged
from gradviz.backends.torch.internals import MODULE_TABLES, version_of
from gradviz.backends.torch.randomness import Restore
from gradviz.backends.torch.shard_internals import local_part
from gradviz.backends.torch.state import leaf_state
from gradviz.backends.torch.watching import internals
from gradviz.backends.torch.watching.room import Room

_PLAIN = (torch.Tensor, int, float, tuple, type(None))
_HOST = torch.device("cpu")
_PROBES = 256  # how many elements are sampled from a tensor that is not copied


def has_elements(tensor: Tensor) -> bool:
    return tensor is not None and not torch.nn.parameter.is_lazy(tensor) and not (tensor.is_meta or tensor.is_nested)


class Snapshot:
    """The saved state of one training step. Call its methods inside `internals.unobserved`."""

    def __init__(self, earlier: Snapshot | None, room: Room) -> None:
        self.copies: dict[int, tuple[Any, Any]] = {}  # by a tensor's id: its data, and the copy
        self._leaves: dict[int, tuple[Any, Callable[[], Any]]] = {}  # by id: the leaf, and the `.grad` that it had
        self._room = room
        self._parked: dict[int, tuple[Any, Parked]] = {}  # by id: the leaf, and its `.grad`
        self._restores: dict[object, Restore] = {}
        self._held: list[object] = []  # so that no id in a key is used again
        # Writing into the last step's copies is many times faster than getting new memory.
        self._spare = {key: copy for key, (_, copy) in earlier.copies.items()} if earlier else {}

    def keep(self, state: Callable[[Any], Restore], owner: Any) -> None:
        """Save an object's state, once. `state(owner)` returns the function that puts it back."""
        if (state, id(owner)) not in self._restores:
            self._restores[state, id(owner)] = state(owner)
            self._held.append(owner)

    def keep_leaves(self, tensors: Iterable[Tensor]) -> None:
        """Save each leaf's `.data`, `.grad` and flags, but not its elements.

        The `.grad` is held weakly, so that `zero_grad` still frees its memory unless it has been copied.
        """
        for tensor in tensors:
            if id(tensor) not in self._leaves and tensor.is_leaf:
                gradient, tensor.grad = tensor.grad, None
                try:
                    self.keep(leaf_state, tensor)
                finally:
                    tensor.grad = gradient
                self._leaves[id(tensor)] = tensor, (lambda: None) if gradient is None else weakref.ref(gradient)

    def gradients(self) -> Iterator[tuple[Any, Any]]:
        """Yield each leaf with the `.grad` that it had, if that tensor is still alive."""
        return ((leaf, gradient) for leaf, get in self._leaves.values() if (gradient := get()) is not None)

    def copy(self, tensors: Iterable[Tensor]) -> None:
        """Save the elements of the tensors that have no copy yet: on their device if it has room, else on the host."""
        targets, sources = [], []
        for tensor in tensors:
            if id(tensor) in self.copies:
                continue
            data = local_part(tensor).data if tensor.layout is torch.strided else tensor
            spare = self._spare.pop(id(tensor), None)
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
        self._spare = {}
        self._held = []


class WriteDetector:
    """Tells whether a tensor has been written to, without copying it.

    A write through `.data` leaves the version counter alone, so with `is_probed` some elements are compared too.
    """

    __slots__ = ("_probe", "_version", "tensor")

    def __init__(self, tensor: Tensor, is_probed: bool) -> None:
        self.tensor = tensor
        self._version = version_of(tensor)
        self._probe = (
            _probe(tensor) if is_probed and tensor.layout is torch.strided and local_part(tensor).numel() else None
        )

    def has_changed(self) -> bool:
        if version_of(self.tensor) != self._version:
            return True
        return self._probe is not None and not torch.equal(self._probe, _probe(self.tensor))


def module_state(module: Any) -> Restore:
    """Return a function that puts back a module's tensors and plain attributes, such as `training` or a counter."""
    if isinstance(module, torch.nn.modules.lazy.LazyModuleMixin) and module.has_uninitialized_params():
        # A lazy module's first call makes its parameters, which are kept.
        return partial(_reset_statistics, module)
    tables = [vars(module), *(getattr(module, name) for name in MODULE_TABLES)]
    before = [dict(table) for table in tables]

    def restore() -> None:
        for table, entries in zip(tables, before, strict=True):
            for name, old in entries.items():
                is_plain = name in table and isinstance(old, _PLAIN) and isinstance(table[name], _PLAIN)
                # PyTorch's own private attributes follow state that cannot be put back, such as a reducer's.
                if is_plain and (table is not tables[0] or name[0] != "_" or not _is_pytorchs(module)):
                    table[name] = old

    return restore


def statistics_state(module: Any) -> Restore:
    """Return a function that resets a module's running statistics if they are not finite. It is for want of a copy."""
    return lambda: all(each.isfinite().all() for each in module.buffers(recurse=False)) or _reset_statistics(module)


def _reset_statistics(module: Any) -> None:
    if hasattr(module, "reset_running_stats") and all(map(has_elements, module.buffers())):
        module.reset_running_stats()


def _is_pytorchs(module: Any) -> bool:
    return type(module).__module__.startswith("torch.") or isinstance(module, torch.nn.parallel.DistributedDataParallel)


def _form(tensor: Tensor, place: Any) -> tuple[object, ...]:
    return tensor.shape, tensor.dtype, tensor.layout, place


def _probe(tensor: Tensor) -> Tensor:
    """Sample evenly spaced elements, as bytes, so that a NaN equals itself."""
    tensor = local_part(tensor)
    size = tensor.numel()
    places = torch.arange(0, size, size // _PROBES | 1, device=tensor.device)
    return tensor[torch.unravel_index(places, tensor.shape) if tensor.ndim else None].contiguous().view(torch.uint8)
