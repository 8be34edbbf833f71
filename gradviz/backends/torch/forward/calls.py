"""A function call with its tensors taken out, so that it can be made again with others."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from gradviz.backends.torch import internals
from gradviz.backends.torch.randomness import Draw, devices_in_use

_SEQUENCES = (list, tuple)


class Slot(int):
    """Stands for the call's input of this number."""

    __slots__ = ()


def tensors_in(item: Any) -> list[Tensor]:
    """List the tensors in a result or an argument, in order, however they are nested."""
    if isinstance(item, torch.Tensor):
        return [item]
    if isinstance(item, dict):
        item = list(item.values())
    return [tensor for part in item for tensor in tensors_in(part)] if isinstance(item, _SEQUENCES) else []


def map_tensors(item: Any, change: Callable[[Any], Any], kind: type = torch.Tensor) -> Any:
    if isinstance(item, kind):
        return change(item)
    if type(item) in _SEQUENCES:
        return type(item)([map_tensors(part, change, kind) for part in item])
    if type(item) is dict:
        return {key: map_tensors(part, change, kind) for key, part in item.items()}
    return item


@dataclass(frozen=True, slots=True)
class Window:
    """Where a view lies in its base."""

    base_shape: tuple[int, ...]
    base_strides: tuple[int, ...]
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    @classmethod
    def of(cls, view: Tensor, base: Tensor) -> Window:
        return cls(base.shape, base.stride(), view.shape, view.stride(), view.storage_offset() - base.storage_offset())

    def copy_of_base(self, base: Tensor) -> Tensor:
        return base.new_empty_strided(self.base_shape, self.base_strides).copy_(base.reshape(self.base_shape))

    def look(self, copy_of_base: Tensor) -> Tensor:
        return copy_of_base.as_strided(self.shape, self.strides, self.offset)

    def __call__(self, base: Tensor) -> Any:
        return self.look(self.copy_of_base(base))


@dataclass(slots=True, eq=False)
class Call:
    function: Any  # None where the result is a constant to autograd
    args: Sequence[Any]
    kwargs: dict[str, Any]
    written: tuple[int, ...] = ()  # the slots that it overwrites, which are then its outputs
    scratch: tuple[int, ...] = ()  # further slots that it may change
    window: Window | None = None  # set where it overwrites a part of its input, through a view
    kept: tuple[int, ...] | None = None  # which tensors of its result are outputs; None for all
    autocast: tuple[str, Any] | None = None  # the device type and the dtype
    draw: Draw | None = None
    blocked: tuple[int, ...] = ()  # the slots that required a gradient and to which autograd made no edge
    bias: int | None = None
    is_bare: bool = False  # its inputs, in order, are all of its arguments; many steps then share this call

    def run(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Compute the outputs for these inputs, which stay as they are."""
        if self.is_bare and self.kept is None:
            return tensors_in(self.function(*inputs))
        given = list(inputs)
        for slot in (*self.written, *self.scratch):
            given[slot] = self.window.copy_of_base(given[slot]) if self.window else given[slot].clone()
        changed = [given[slot] for slot in self.written]
        if self.window is not None:
            given[self.written[0]] = self.window.look(changed[0])
        args, kwargs = map_tensors((list(self.args), self.kwargs), given.__getitem__, Slot)
        has_out = kwargs.pop("out", None) is not None  # which autograd refuses
        with nullcontext() if self.autocast is None and self.draw is None else self._as_it_was():
            outputs = tensors_in(self.function(*args, **kwargs))
        if has_out:
            return self._as_written(outputs, changed)
        return changed or (outputs if self.kept is None else [outputs[position] for position in self.kept])

    def _as_written(self, outputs: list[Tensor], targets: list[Tensor]) -> list[Any]:
        if self.window is None:
            return [output.to(target.dtype) for output, target in zip(outputs, targets, strict=True)]
        whole = self.window.copy_of_base(targets[0])
        self.window.look(whole).copy_(outputs[0])
        return [whole]

    @contextmanager
    def _as_it_was(self) -> Iterator[None]:
        with ExitStack() as stack:
            if self.autocast is not None:
                stack.enter_context(torch.autocast(*self.autocast, cache_enabled=False))
            if self.draw is not None:
                stack.enter_context(self.draw.again())
            yield


@dataclass(frozen=True, slots=True)
class Modes:
    """The modes of autograd at the time when this is made."""

    has_grad: bool = field(default_factory=torch.is_grad_enabled)
    is_inference: bool = field(default_factory=torch.is_inference_mode_enabled)


def autocast_for(tensors: Sequence[Tensor]) -> tuple[str, Any] | None:
    """Return the device type and the dtype of the autocast that applies to these tensors, if one does."""
    device = "cpu" if not tensors or tensors[0].is_cpu else tensors[0].device.type
    is_on = (device == "cpu" or torch.amp.is_autocast_available(device)) and torch.is_autocast_enabled(device)
    return (device, torch.get_autocast_dtype(device)) if is_on else None


@contextmanager
def plain_autograd() -> Iterator[None]:
    """Switch off inference mode and autocast, which the calls that are made again did not run in."""
    with torch.inference_mode(False), ExitStack() as stack:
        for device in filter(torch.amp.is_autocast_available, {each.type for each in devices_in_use()}):
            if torch.is_autocast_enabled(device):
                stack.enter_context(torch.autocast(device, enabled=False))
        yield


@contextmanager
def grad_mode_kept() -> Iterator[None]:
    """Put the grad mode back afterwards. Code that is stopped or interrupted may not get to do so."""
    was_enabled = torch.is_grad_enabled()
    try:
        yield
    finally:
        with internals.unseen():
            torch.set_grad_enabled(was_enabled)
