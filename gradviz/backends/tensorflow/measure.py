"""Reading TensorFlow's tensors and ops for the trace."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from gradviz.backends.tensorflow import devices, internals
from gradviz.backends.tensorflow.log_types import (
    Attrs,
    Call,
    TfStep,
    TfTensor,
    TfValue,
)
from gradviz.record.assemble import Attributes, Measures
from gradviz.record.device_meter import DeviceMeter
from gradviz.record.movement import distance_between, sample_arrays
from gradviz.trace.model import Tensor, Trace
from gradviz.trace.stats import Array, Index, Stats, norm_of

_LONGEST_ATTRIBUTE = 80
# Their results have the same elements as their inputs, so they need not be measured again.
_KEEP_ELEMENTS = frozenset({"ReadVariableOp", "Identity", "Reshape", "Transpose", "ExpandDims", "Squeeze"})


class _Traits(NamedTuple):
    name: str
    carries_gradient: bool
    has_numbers: bool


@cache
def _traits_of(dtype_number: int) -> _Traits:
    dtype = tf.as_dtype(dtype_number)
    is_inexact = bool(dtype.is_floating or dtype.is_complex)
    return _Traits(dtype.name, is_inexact or dtype == tf.variant, is_inexact or bool(dtype.is_integer or dtype.is_bool))


def _traits(tensor: TfTensor) -> _Traits:
    is_eager = type(tensor) is internals.EagerTensor
    return _traits_of(internals.dtype_number(tensor) if is_eager else tensor.dtype.as_datatype_enum)


def carries_gradient(tensor: TfTensor) -> bool:
    return tensor is not None and _traits(tensor).carries_gradient


def is_numeric(candidate: object) -> bool:
    return type(candidate) is internals.EagerTensor and _traits(candidate).has_numbers


def array_of(tensor: TfTensor) -> Array | None:
    return np.asarray(internals.view_of(tensor)) if tensor is not None and _traits(tensor).has_numbers else None


class Meter:
    """Measures tensors: in place on the host, and by reductions that are fetched together on an accelerator."""

    def __init__(self, fetches_small: bool = True) -> None:
        self._on_device = DeviceMeter(devices.REDUCTIONS, fetches_small)

    def of_tensor(self, tensor: TfTensor, shape: Index | None = None) -> Stats | None:
        """Measure a tensor, which stays referenced until `shrink`. `shape` is that of a sparse one with its values."""
        if tensor is None or not _traits(tensor).has_numbers:
            return None
        if not devices.is_on_host(tensor):
            return self._on_device.measure(tensor, tensor.dtype.size, shape)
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
            return self.of_tensor(devices.summed_rows(gradient.values, gradient.indices, shape and shape[0]), shape)
        values = np.asarray(internals.view_of(gradient.values))
        rows = np.asarray(internals.view_of(gradient.indices)).reshape(-1)
        order = np.argsort(rows, kind="stable")
        starts = np.unique(rows[order], return_index=True)[1]
        with np.errstate(all="ignore"):
            summed = np.add.reduceat(values[order].astype(np.result_type(values.dtype, np.float32), copy=False), starts)
        return _of_array(summed, shape)


def _of_array(array: Array, shape: Index | None) -> Stats:
    return Stats(array.shape if shape is None else shape, norm_of(array), None, array)


def value_stats(value: TfValue) -> Stats | None:
    """Measure one value by itself.

    What left for NumPy, and what may have come back, is read on the host: they are matched by norms that round alike.
    """
    if value.on_host or (value.derived and value.step.origin is not None):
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

    return [stats and stats.norm for stats in [of_difference(*pair) for pair in pairs]]


def _tensor(meter: Meter, earlier: Sequence[Tensor], value: TfValue, producer: int) -> Tensor:
    if value.live is None:
        return Tensor(producer, (), "unknown", False, None)
    name, differentiable, has_numbers = _traits(value.live)
    differentiable = differentiable and not value.on_host
    if not has_numbers:
        return Tensor(producer, internals.shape_of(value.live), name, differentiable, None)
    step = value.step
    stats = earlier[step.inputs[0].index].value if step.op in _KEEP_ELEMENTS and step.inputs else None
    shape = internals.shape_of(value.live)
    if stats is None or step.op != "ReadVariableOp":
        is_known = stats is not None and stats.size == math.prod(shape) and devices.is_on_host(value.live)
        stats = (
            stats.rearranged(np.asarray(internals.view_of(value.live)))
            if stats and is_known
            else meter.of_tensor(value.live)
        )
    return Tensor(producer, shape, name, differentiable, stats)


def attrs_by_name(attrs: Attrs) -> dict[str, Any]:
    return dict(zip(attrs[::2], attrs[1::2], strict=True)) if attrs else {}


def flat_attrs(named: dict[str, Any]) -> Attrs:
    return tuple(part for pair in named.items() for part in pair) or None


def _attributes(known: dict[object, Attributes], step: TfStep) -> Attributes:
    call = step.call
    if call is None or not call.attrs:
        return ()
    try:
        shown = known.get((call.op, call.attrs))
    except (TypeError, ValueError):  # a list, or a shape that is not whole, has no hash
        return _shown(call)
    return known.setdefault((call.op, call.attrs), _shown(call)) if shown is None else shown


def _shown(call: Call) -> Attributes:
    hidden = _type_attributes(call.op)
    pairs = attrs_by_name(call.attrs).items()
    shown = [(name, value) for name, value in pairs if not (name in hidden or value is None or value is False)]
    return tuple((name, _text(value)) for name, value in shown)


@cache
def _type_attributes(op: str) -> frozenset[str]:
    """Name the op's attributes that are dtypes, which its tensors already show."""
    return frozenset(attr.name for attr in getattr(internals.op_definition(op), "attr", ()) if "type" in attr.type)


def _text(value: object) -> str:
    return (value.decode(errors="replace") if isinstance(value, bytes) else str(value))[:_LONGEST_ATTRIBUTE]


def _seed_elements(seed: TfTensor) -> Array | None:
    return array_of(seed) if type(seed) is internals.EagerTensor else None


def measures_for(trace: Trace) -> Measures:
    tensor, attributes = partial(_tensor, Meter(), trace.tensors), partial(_attributes, {})
    return Measures(tensor, attributes, lambda value: array_of(value.live), _seed_elements)
