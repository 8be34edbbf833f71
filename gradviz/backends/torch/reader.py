"""Reading PyTorch's tensors and calls for the trace."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch

from gradviz.backends.torch.errors import dtype_name
from gradviz.backends.torch.forward.calls import Slot
from gradviz.backends.torch.forward.memory import Live
from gradviz.backends.torch.log_types import TorchPass, TorchStep, TorchValue
from gradviz.backends.torch.measure import MOST_BATCHED, Meter, carries_gradient, each_of, is_small, on_host, stacked
from gradviz.record.assemble import Attributes, Measures
from gradviz.record.log import ancestry
from gradviz.trace.model import Tensor, Trace
from gradviz.trace.stats import Array, Stats

_LONGEST_ATTRIBUTE = 80
_SETTINGS = (int, float, str, slice, torch.dtype)


class Reader:
    def __init__(self) -> None:
        self._meter = Meter(is_lasting=True)
        self._dtypes: dict[Any, tuple[str, bool]] = {}
        self.measures = Measures(self._tensor, _attributes, _elements, on_host)

    def stats(self, value: TorchValue) -> Stats | None:
        live = value.live
        if live.stats is None:
            live.stats = self._meter.measure(live.stored())
            self._meter.flush()
        return live.stats

    def copy_small_values(self, steps: Sequence[TorchStep]) -> None:
        """Measure the small values in batches. The copy that this takes then replaces their tensors."""
        by_shape: dict[Any, list[Live]] = defaultdict(list)
        for step in steps:
            for value in step.outputs:
                live = value.live
                if live.data is None and is_small(tensor := live.tensor) and tensor.is_contiguous():
                    by_shape[tensor.shape].append(live)
        for size, lives in by_shape.items():
            shape = tuple(size)
            for start in range(0, len(lives), MOST_BATCHED):
                batch = lives[start : start + MOST_BATCHED]
                arrays, norms = stacked([live.tensor for live in batch])
                for live, norm, array in zip(batch, norms, each_of(arrays), strict=True):
                    live.stats = Stats(shape, norm, None, array)
                    live.array = array

    def complete_nodes(self, trace: Trace, steps: Sequence[TorchStep]) -> None:
        self._meter.flush()
        for step, node in zip(steps, trace.nodes, strict=True):
            if step.call is not None:
                node.blocked, node.bias = step.call.blocked, step.call.bias

    def note_unread(self, trace: Trace, records: Sequence[TorchPass]) -> None:
        if all(tensor.value is not None for tensor in trace.tensors):
            return
        behind = ancestry(root for record in records for root in record.roots)
        if unread := [value for value in behind if value.index >= 0 and value.live.stats is None]:
            trace.has_values = not any(
                root.live.stats is None and root.live.stored().is_meta for record in records for root in record.roots
            )
            trace.unchecked.append(
                f"The numbers of {len(unread):,} tensors were not checked: they are meta, nested, quantised or wrapped."
            )

    def _tensor(self, value: TorchValue, producer: int) -> Tensor:
        live = value.live
        if live.array is not None and live.stats is not None:
            return Tensor(producer, live.stats.shape, "float32", True, live.stats)
        data = live.stored()
        if (stats := live.stats) is None:
            stats = live.stats = self._meter.measure(data)
        name, is_float = self._dtypes.get(data.dtype) or self._dtype_of(data)
        shape = stats.shape if stats is not None else () if data.is_nested else tuple(data.shape)
        return Tensor(producer, shape, name, is_float and not value.on_host, stats)

    def _dtype_of(self, data: Any) -> tuple[str, bool]:
        return self._dtypes.setdefault(data.dtype, (dtype_name(data), carries_gradient(data)))


def _attributes(step: TorchStep) -> Attributes:
    call = step.call
    if call is None or call.is_bare or step.origin is not None:
        return ()
    pairs = [(f"argument {position}", item) for position, item in enumerate(call.args, 1) if type(item) is not Slot]
    if call.kwargs:
        pairs += call.kwargs.items()
    return tuple((name, str(item)[:_LONGEST_ATTRIBUTE]) for name, item in pairs if _is_setting(item))


def _is_setting(item: object) -> bool:
    if isinstance(item, list | tuple):
        return not (item and isinstance(item[0], Slot))
    return isinstance(item, _SETTINGS) and item is not False and not isinstance(item, Slot)


def _elements(value: TorchValue) -> Array | None:
    data = value.live.stored()
    return None if data.is_meta else on_host(data)
