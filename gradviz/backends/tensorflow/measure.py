"""Statistics of tensors. On an accelerator they are computed there, and fetched for many tensors at once."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from gradviz.backends.tensorflow import devices, internals
from gradviz.backends.tensorflow.log_types import (
    Husk,
    TfTensor,
    TfValue,
)
from gradviz.record.device_meter import DeviceMeter
from gradviz.record.movement import distance_between, sample_arrays
from gradviz.trace.stats import Array, Index, Stats, norm_of


class _Traits(NamedTuple):
    name: str
    carries_gradient: bool
    has_numbers: bool
    itemsize: int  # 0 without numbers


@cache
def _traits_by_number(dtype_number: int) -> _Traits:
    dtype = tf.as_dtype(dtype_number)
    is_inexact = bool(dtype.is_floating or dtype.is_complex)
    has_numbers = is_inexact or bool(dtype.is_integer or dtype.is_bool)
    return _Traits(dtype.name, is_inexact or dtype == tf.variant, has_numbers, dtype.size if has_numbers else 0)


def traits_of(tensor: TfTensor) -> _Traits:
    is_eager = type(tensor) is internals.EagerTensor
    return _traits_by_number(internals.dtype_number(tensor) if is_eager else tensor.dtype.as_datatype_enum)


def carries_gradient(tensor: TfTensor) -> bool:
    return tensor is not None and traits_of(tensor).carries_gradient


def is_numeric(candidate: object) -> bool:
    return type(candidate) is internals.EagerTensor and traits_of(candidate).has_numbers


def array_of(tensor: TfTensor) -> Array | None:
    return np.asarray(internals.view_of(tensor)) if is_numeric(tensor) else None


def bytes_of(live: TfTensor | Husk | None) -> int:
    """Count the bytes of a tensor's numbers."""
    if type(live) is internals.EagerTensor:
        return internals.element_count(live) * _traits_by_number(internals.dtype_number(live)).itemsize
    return 0 if live is None else math.prod(live.shape) * traits_of(live).itemsize


class Meter:
    """Measures tensors: in place on the host, and by reductions that are fetched together on an accelerator."""

    def __init__(self, fetches_small: bool = True) -> None:
        self._on_device = DeviceMeter(devices.REDUCTIONS, fetches_small)

    def of_tensor(self, tensor: TfTensor, shape: Index | None = None) -> Stats | None:
        """Measure a tensor, which stays referenced until `shrink`. `shape` is that of a sparse one with its values."""
        if not is_numeric(tensor):
            return None
        if not devices.is_on_host(tensor):
            return self._on_device.measure(tensor, traits_of(tensor).itemsize, shape)
        return _of_array(np.asarray(internals.view_of(tensor)), shape)

    def of_gradient(self, gradient: TfTensor) -> Stats | None:
        """Measure a gradient. None for one that is being traced into a graph, and for a list of tensors."""
        if type(gradient) is internals.EagerTensor:
            return self.of_tensor(gradient)
        if isinstance(gradient, tf.IndexedSlices):
            return self._of_slices(gradient) if type(gradient.values) is internals.EagerTensor else None
        return Stats.of(np.array(gradient)) if isinstance(gradient, np.ndarray | float) else None

    def flush(self) -> None:
        """Fetch the norms that are still on a device."""
        self._on_device.flush()

    def _of_slices(self, gradient: TfTensor) -> Stats | None:
        """Measure `IndexedSlices` as the dense gradient, in which repeated rows are summed."""
        dense = gradient.dense_shape
        shape = None if dense is None else tuple(int(length) for length in internals.view_of(dense))
        if not devices.is_on_host(gradient.values):
            return self.of_tensor(
                devices.summed_rows(gradient.values, gradient.indices, shape[0] if shape else None), shape
            )
        values = np.asarray(internals.view_of(gradient.values))
        rows = np.asarray(internals.view_of(gradient.indices)).reshape(-1)
        order = np.argsort(rows, kind="stable")
        starts = np.unique(rows[order], return_index=True)[1]
        with np.errstate(all="ignore"):
            summed = np.add.reduceat(values[order].astype(np.result_type(values.dtype, np.float32), copy=False), starts)
        return _of_array(summed, shape)


def _of_array(array: Array, shape: Index | None) -> Stats:
    return Stats(array.shape if shape is None else shape, norm_of(array), None, array)


def is_matched_on_host(value: TfValue) -> bool:
    """Say whether a value left for NumPy, or may have come back. These are matched by norms, which must round alike."""
    return value.on_host or (value.derived and value.step.origin is not None)


def value_stats(value: TfValue) -> Stats | None:
    """Measure one value by itself."""
    if type(value.live) is Husk:
        step = value.step
        return value_stats(step.inputs[0]) if value.live.stats is None and step.inputs else value.live.stats
    if is_matched_on_host(value):
        array = array_of(value.live)
        return None if array is None else Stats.of(array)
    return Meter().of_tensor(value.live)


def gradient_stats(gradient: TfTensor) -> Stats | None:
    """Measure one gradient by itself, and keep nothing large of it."""
    meter = Meter()
    stats = meter.of_gradient(gradient)
    meter.flush()
    return stats and stats.shrink()


def sample_tensors(tensors: Sequence[TfTensor | None]) -> list[Array | None]:
    """Take a sample of each tensor's elements, with one transfer for all that are on an accelerator."""
    distant = {at: each for at, each in enumerate(tensors) if is_numeric(each) and not devices.is_on_host(each)}
    samples = sample_arrays([None if at in distant else array_of(each) for at, each in enumerate(tensors)])
    for at, array in zip(distant, devices.fetch(list(map(devices.sampled, distant.values()))), strict=True):
        samples[at] = None if array.dtype.kind == "c" else array.astype(np.float64)
    return samples


def distances(pairs: Sequence[tuple[TfTensor, TfTensor]]) -> list[float | None]:
    """Compute the norm of each pair's difference, on the device of the second."""
    meter = Meter(fetches_small=False)

    def of_difference(before: TfTensor, after: TfTensor) -> Stats | None:
        if not (is_numeric(before) and is_numeric(after)):
            return None
        if devices.is_on_host(after):
            return Stats((), distance_between(np.asarray(array_of(before)), np.asarray(array_of(after))))
        stats = meter.of_tensor(devices.difference(before, after))
        return stats and stats.shrink()

    return [None if stats is None else stats.norm for stats in [of_difference(*pair) for pair in pairs]]
