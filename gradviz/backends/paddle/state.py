"""Leaving no mark: the contents, `.grad` and flags of tensors, optimizers, schedulers, scalers and random streams."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import paddle

from gradviz.backends.paddle import internals
from gradviz.backends.paddle.forward.calls import tensors_in
from gradviz.backends.paddle.internals import Tensor
from gradviz.backends.paddle.measure import Live, on_host
from gradviz.record.rehearsal.objects.contents import own_state

Restore = Callable[[], None]
Snapshot = Callable[[Any], Restore]


class State:
    """For each object that the run may change, what puts it back."""

    def __init__(self) -> None:
        self._kept: dict[tuple[Snapshot, object], tuple[Any, Restore]] = {}  # with the owner, or a weak reference

    def keep(self, snapshot: Snapshot, owner: Any) -> bool:
        """Take the snapshot of the owner, unless it has been taken. Returns whether it was new."""
        key = snapshot, id(owner)
        if key in self._kept:
            return False
        self._kept[key] = owner, snapshot(owner)
        return True

    def keep_tensor(self, tensor: Tensor, live: Live | None = None) -> None:
        """Save a tensor. `live` spares a second copy, if the elements have just been read."""
        if (_tensor, id(tensor)) not in self._kept:
            self._kept[_tensor, id(tensor)] = tensor, _tensor(tensor, live)

    def loosen(self, tensor: Tensor) -> None:
        """Let a saved tensor, such as a loader's batch, be freed when the code drops it. Call `forget` then."""
        if (key := (_tensor, id(tensor))) in self._kept:
            self._kept[key] = weakref.ref(tensor), self._kept[key][1]

    def forget(self, tensor_id: int, is_written: bool) -> None:
        """Drop the copy of a tensor that is being freed, unless its memory was written, which another may share."""
        if (kept := self._kept.pop((_tensor, tensor_id), None)) and is_written:
            self._kept[_tensor, object()] = kept

    def keep_attributes(self, owner: Any) -> None:
        if self.keep(attributes, owner):
            for tensor in tensors_in(vars(owner)):
                self.keep_tensor(tensor)

    def keep_streams(self) -> None:
        self.keep(streams, None)

    def restore(self) -> None:
        has_tensors = any(snapshot is _tensor for snapshot, _ in list(self._kept))
        with internals.dynamic_mode() if has_tensors else nullcontext():
            for _, restore in reversed(list(self._kept.values())):
                restore()

    def go_back_to(self, earlier: State) -> None:
        """Put everything as it was when the earlier run began, until `restore`."""
        for (snapshot, _), (owner, _) in earlier._kept.items():
            if type(owner) is not weakref.ref or (owner := owner()) is not None:
                self.keep(snapshot, owner)
        earlier.restore()

    def clear(self) -> None:
        self._kept = {}


def streams(_: None = None) -> Restore:
    states = [(device, paddle.get_rng_state(device)) for device in {"cpu", paddle.get_device()}]

    def restore() -> None:
        for device, state in states:
            paddle.set_rng_state(state, device)

    return restore


@contextmanager
def streams_rewound() -> Iterator[None]:
    restore = streams()
    try:
        yield
    finally:
        restore()


def _tensor(tensor: Tensor, live: Live | None = None) -> Restore:
    """Save a tensor on the host. What this gives does not keep the tensor itself alive."""
    before = replace(live or Live.of(tensor), tensor=None)
    find, memory = weakref.ref(tensor), tensor.detach()
    is_leaf, is_stopped = tensor.is_leaf, tensor.stop_gradient
    restore_gradient = gradient_of(tensor, to_host=True) if is_leaf else lambda: None

    def restore() -> None:
        tensor = memory if (found := find()) is None else found
        if before.array is not None and tensor.dtype == memory.dtype and tensor.is_dense():  # else see `storage`
            now = on_host(memory)
            if now is None or not np.array_equal(now, before.array, equal_nan=before.is_float):
                _write(memory, before.fresh_tensor())
            if internals.storage_of(tensor) != before.storage or tensor.shape != memory.shape:
                internals.share_memory(memory.detach(), tensor)
        if is_leaf and not tensor.is_leaf:  # a buffer that took up a history
            tensor.detach_()
        restore_gradient()
        tensor.stop_gradient = is_stopped

    return restore


def storage(tensor: Tensor) -> Restore:
    """Save the memory of a tensor and of its gradient, which a cast or a move replaces."""
    tensors = [each for each in (tensor, tensor.grad) if each is not None and internals.has_elements(each)]
    restores = list(map(internals.keep_storage, tensors))

    def restore() -> None:
        for each in restores:
            each()

    return restore


def gradient_of(tensor: Tensor, to_host: bool = False) -> Restore:
    """Save a tensor's `.grad`, without keeping the tensor alive. A sparse one stays on its device."""
    find, gradient = weakref.ref(tensor), tensor.grad
    make: Callable[[], Any] | None = None
    if gradient is not None and internals.has_elements(gradient):
        is_moved = to_host and gradient.is_dense()
        make = replace(Live.of(gradient), tensor=None).fresh_tensor if is_moved else partial(_copy, _copy(gradient))

    def restore() -> None:
        if (found := find()) is not None:
            put_gradient(found, make and make())

    return restore


def _copy(gradient: Tensor) -> Any:
    """Copy a gradient, also a sparse one, on which Paddle 3.3's `clone` crashes. Once it does not, `clone` will do."""
    if not gradient.is_selected_rows():
        return gradient.detach().clone()
    copy = paddle.Tensor()
    copy.copy_(gradient, True)
    return copy


def put_gradient(tensor: Tensor, gradient: Tensor) -> None:
    if tensor.grad is not None:
        tensor.clear_gradient(False)
    if gradient is not None:
        tensor.stop_gradient, is_stopped = False, tensor.stop_gradient
        internals.set_gradient(tensor, gradient)
        tensor.stop_gradient = is_stopped


def _write(memory: Tensor, elements: Tensor) -> None:
    if memory.is_contiguous():
        memory.set_value(elements)
    else:
        paddle.assign(elements, memory)


def attributes(owner: Any) -> Restore:
    restore_attributes = own_state(owner)
    names_before = len(vars(owner).get(internals.OPTIMIZER_NAMES, ()))

    def restore() -> None:
        for name in reversed(vars(owner).get(internals.OPTIMIZER_NAMES, [])[names_before:]):
            internals.take_back_name(name)
        restore_attributes()

    return restore
