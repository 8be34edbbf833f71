"""The state of PyTorch's random generators."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

Restore = Callable[[], object]
_BUILT_IN = ("cuda", "xpu", "mps", "mtia")


def generator_state(source: Any) -> Restore:
    """Return a function that puts a generator, or a device's default one, back to where it is now."""
    if isinstance(source, torch.Generator):
        return partial(source.set_state, source.get_state())
    if source.type in ("cpu", "meta"):
        return partial(torch.set_rng_state, torch.get_rng_state())
    module: Any = getattr(torch, source.type, None)
    if not hasattr(module, "get_rng_state"):
        return lambda: None
    return partial(module.set_rng_state, module.get_rng_state(source), source)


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


class Draw:
    """The point in its stream at which an op drew its numbers."""

    __slots__ = ("_rewind", "_source")

    def __init__(self, source: Any) -> None:
        self._source = source
        self._rewind = generator_state(source)

    @contextmanager
    def again(self) -> Iterator[None]:
        restore = generator_state(self._source)
        self._rewind()
        try:
            yield
        finally:
            restore()
