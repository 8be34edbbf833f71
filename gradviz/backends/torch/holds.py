"""How the log holds PyTorch's tensors: tightly at first, in a lean run by their elements alone, or not at all."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gradviz.backends.torch import internals
from gradviz.backends.torch.allocator import ALLOCATOR
from gradviz.backends.torch.backward.observer import Observer
from gradviz.backends.torch.copies import can_leave_device
from gradviz.backends.torch.forward.calls import Call, map_tensors, plain_autograd
from gradviz.backends.torch.forward.lockstep import NeedsWorkers
from gradviz.backends.torch.forward.memory import Live
from gradviz.backends.torch.forward.values import UNSEEN_EDIT, Values
from gradviz.backends.torch.log_types import InnerPass, TorchStep, TorchValue
from gradviz.backends.torch.measure import is_ordinary, on_host, sample_tensors
from gradviz.backends.torch.shard_internals import local_part
from gradviz.backends.torch.summaries import DeviceSummaries
from gradviz.record.failures import describe
from gradviz.record.keeping.histograms import Histograms
from gradviz.record.keeping.holds import Holds
from gradviz.trace.roles import Role
from gradviz.trace.stats import Array, Stats

_NOT_FUNCTIONS = (InnerPass, NeedsWorkers)
_FETCHED_TOGETHER = 2**20  # bytes: a larger tensor is worth a transfer of its own


class TorchHolds(Holds):
    def __init__(self, values: Values, observer: Observer) -> None:
        self._values = values
        self._observer = observer
        self._summaries = DeviceSummaries()
        self._histograms = Histograms()

    def size_of(self, value: TorchValue) -> int:
        live = value.live
        tensor = live.tensor if live.data is None else live.data
        if tensor is None or not (value.is_gone or is_ordinary(tensor)):
            return 0
        return int(tensor.nbytes)

    def is_on_device(self, value: TorchValue) -> bool:
        return not value.live.stored().is_cpu

    def loosen(self, steps: Sequence[TorchStep]) -> None:
        self._observer.loosen()
        for step in steps:
            if step.call is not None and not step.call.is_bare:
                _drop_lenders(step.call)
            for value in step.outputs:
                if (
                    value.holder is None
                    and value.live.tensor is not None
                    and is_ordinary(local_part(value.live.tensor))
                ):
                    self._values.loosen(value)

    def sample(self, values: Sequence[TorchValue]) -> Sequence[Array | None]:
        return sample_tensors([value.live.stored() for value in values])

    def let_go(self, values: Sequence[TorchValue]) -> None:
        with internals.unseen(), torch.set_grad_enabled(False):
            for value in values:
                live, step = value.live, value.step
                data = live.stored()
                live.stats = live.stats.summarise(False) if live.stats else self._measure(value, data)
                live.array = None
                live.device = live.device or data.device
                live.data = _form(data.shape, data.dtype)
                if not step.inputs and isinstance(step.origin, np.ndarray):
                    step.origin, step.call = np.empty(0), step.call and Call(None, (), {})

    def take_back(self, value: TorchValue) -> bool:
        live = value.live
        tensor = live.original()
        if tensor is None or live.epoch != live.memory.epoch:
            return False
        with internals.unseen():
            live.data, live.device = local_part(tensor).detach(), None
        return True

    def can_recompute(self, step: TorchStep) -> bool:
        call = step.call
        if call is None or call.function is None or type(call.function) in _NOT_FUNCTIONS or step.op == UNSEEN_EDIT:
            return False
        if step.role is Role.CUSTOM and step.op != "register_hook":
            return len(_results_inside(step)) == len(step.outputs)
        return all(value.is_gone or is_ordinary(value.live.stored()) for value in step.inputs)

    def recompute(self, step: TorchStep) -> None:
        assert step.call is not None
        with internals.unseen(), plain_autograd(), torch.set_grad_enabled(False):
            if inside := _results_inside(step):  # so that the user's `forward` does not run again
                outputs = [value.live.elements() for value in inside]
            else:
                outputs = step.call.run([value.live.usable() for value in step.inputs])
        for value, tensor in zip(step.outputs, outputs, strict=True):
            if value.is_gone:
                value.live.data, value.live.device = tensor, None

    def flush(self) -> None:
        """Complete the statistics of the values that were let go on a device."""
        with internals.unseen():
            self._summaries.flush()

    def move_to_host(self, steps: Sequence[TorchStep]) -> None:
        """Take what is still kept off the device, once the run has ended, so that training has all its room again."""
        groups: dict[object, list[Live]] = defaultdict(list)
        for step in steps:
            if step.call is not None and not step.call.is_bare:
                _drop_lenders(step.call)
            for value in step.outputs:
                live = value.live
                if live.array is None and not live.data.is_cpu and can_leave_device(data := live.data):
                    groups[(data.device, data.dtype) if data.nbytes <= _FETCHED_TOGETHER else live].append(live)
        for lives in groups.values():
            parts = [live.data.reshape(-1) for live in lives]
            fetched = (torch.cat(parts) if len(parts) > 1 else parts[0]).cpu().split([len(part) for part in parts])
            for live, part in zip(lives, fetched, strict=True):
                live.data, live.device = part.view(live.data.shape), live.data.device

    def _measure(self, value: TorchValue, data: Tensor) -> Stats:
        if (with_histogram := self._histograms.is_due(value, tuple(data.shape))) or data.is_cpu:
            return Stats.of(on_host(data)).summarise(with_histogram)
        stats = Stats(tuple(data.shape), math.nan)
        try:
            self._summaries.add(stats, data)
        except RuntimeError as error:
            if not ALLOCATOR.has_refused(describe(error)):
                raise
            return Stats.of(on_host(data.cpu())).summarise(False)  # a full device must still be able to let go
        return stats


def _results_inside(step: TorchStep) -> list[TorchValue]:
    """List what the `forward` of a custom Function returned, which stands last among the Function's inputs."""
    return [value for value in step.inputs if value.step.rule is step] if step.role is Role.CUSTOM else []


@lru_cache(1024)
def _form(shape: torch.Size, dtype: torch.dtype) -> Tensor:
    """Make a tensor without elements, which stands in for all those of its shape that are gone."""
    with torch.inference_mode(False):
        return torch.empty(shape, dtype=dtype, device="meta")


def _drop_lenders(call: Call) -> None:
    """Replace each argument that only lends its form, as in `zeros_like(x)`, by one element that is repeated."""

    def shrunk(tensor: Tensor) -> Any:
        with internals.unseen():
            return tensor.new_zeros(()).expand(tensor.shape) if is_ordinary(tensor) and any(tensor.stride()) else tensor

    if any(isinstance(item, Tensor) for item in call.args):
        call.args = map_tensors(list(call.args), shrunk)
