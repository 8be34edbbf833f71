"""The state of PyTorch's random generators."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

Restore = Callable[[], object]
_BUILT_IN = ("cuda", "xpu", "mps", "mtia")
RECURRENT_OPS = frozenset({"lstm", "gru", "rnn_tanh", "rnn_relu"})
CUDNN_DROPOUT = (
    "cuDNN keeps the dropout of recurrent layers in a stream that cannot be put back: this run's masks are not "
    "those that training drew or would have drawn, and later training draws other ones than without it."
)


def generator_state(source: Any) -> Restore:
    """Return a function that puts a generator, or a device's default one, back to where it is now.

    It leaves one alone that has not moved, since setting a generator also restarts cuDNN's dropout.
    """
    read, write = _accessors(source)
    state = read()
    return lambda: torch.equal(read(), state) or write(state)


def _accessors(source: Any) -> tuple[Callable[[], Tensor], Callable[[Tensor], object]]:
    """Give the functions that read and write a generator's state. For a device without one they do nothing."""
    if isinstance(source, torch.Generator):
        return source.get_state, source.set_state
    if source.type in ("cpu", "meta"):
        return torch.get_rng_state, torch.set_rng_state
    module: Any = getattr(torch, source.type, None)
    if not hasattr(module, "get_rng_state"):
        return partial(torch.empty, 0, device="cpu"), lambda state: None
    return partial(module.get_rng_state, source), lambda state: module.set_rng_state(state, source)


def devices_in_use() -> list[Any]:
    """List the CPU and the devices that have been started. Asking another for its generator would start it."""
    devices = [torch.device("cpu")]
    # An accelerator that a plug-in registers hides the one that PyTorch was built for.
    accelerator = torch.accelerator.current_accelerator()
    for name in dict.fromkeys(() if accelerator is None else (accelerator.type, *_BUILT_IN)):
        module = getattr(torch, name, None)
        is_started = getattr(module, "is_initialized", None) or getattr(module, "is_available", None)
        if module is not None and is_started is not None and is_started():
            devices += [torch.device(name, index) for index in range(module.device_count())]
    return devices


def streams_state(_: object = None) -> Restore:
    """Return a function that puts back every device's default generator, also of one that is started meanwhile."""
    restores = {device: generator_state(device) for device in devices_in_use()}

    def restore() -> None:
        for device in devices_in_use():
            restores.get(device, partial(_rewind_to_seed, device))()

    return restore


def _rewind_to_seed(device: Any) -> None:
    module = torch.get_device_module(device)
    if hasattr(module, "initial_seed"):
        with module.device(device):
            module.manual_seed(module.initial_seed())


def uses_cudnn_dropout(op: str, args: Sequence[Any]) -> bool:
    """Say whether this call draws from cuDNN's own stream, which is seeded once from the device's generator."""
    if op not in RECURRENT_OPS:
        return False
    rates = (rate for rate, is_training in pairwise(args) if type(rate) is float and is_training is True)
    return any(rates) and bool(torch.backends.cudnn.is_acceptable(args[0]))


class Draw:
    """The point in its stream at which an op drew its numbers."""

    __slots__ = ("_source", "rewind")

    def __init__(self, source: Any) -> None:
        self._source = source
        read, write = _accessors(source)
        self.rewind = partial(write, read())  # it also makes cuDNN seed its dropout from this point

    @contextmanager
    def again(self) -> Iterator[None]:
        restore = generator_state(self._source)
        self.rewind()
        try:
            yield
        finally:
            restore()
