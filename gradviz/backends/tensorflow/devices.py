"""Working on tensors where they are. No op here is seen by a hook or a tape, and only `fetch` waits for a device."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from gradviz.backends.tensorflow import internals
from gradviz.backends.tensorflow.log_types import TfTensor
from gradviz.record.device_meter import Reductions
from gradviz.record.movement import stride_for
from gradviz.trace.stats import Array

HOST = "/device:CPU:0"
_INDEX: int = tf.int32.as_datatype_enum


def is_on_host(tensor: TfTensor) -> bool:
    """Say whether NumPy can read the tensor in place."""
    return "device:CPU:" in tensor.backing_device


def to_host(tensor: TfTensor) -> TfTensor:
    """Copy a tensor of numbers from an accelerator to main memory. Any other is returned as it is."""
    stays = tensor is None or is_on_host(tensor) or not tensor.dtype.is_numpy_compatible
    return tensor if stays else internals.copy_to(tensor, HOST)


def beside(other: TfTensor, tensor: TfTensor) -> TfTensor:
    """Give the tensor on the other's device. An op would copy it by itself, but keep that copy for as long as it."""
    return tensor if tensor.device == other.device else internals.copy_to(tensor, other.device)


def fetch(tensors: Sequence[TfTensor]) -> list[Array]:
    """Copy tensors to NumPy, with one transfer for each device and dtype."""
    groups: dict[object, list[int]] = defaultdict(list)
    for position, tensor in enumerate(tensors):
        groups[tensor.backing_device, internals.dtype_number(tensor)].append(position)
    arrays: dict[int, Array] = {}
    for positions in groups.values():
        parts = [_flat(tensors[position]) for position in positions]
        joined = parts[0] if len(parts) == 1 else _run("ConcatV2", *parts, _index(0), N=len(parts), Tidx=_INDEX)
        elements, start = np.asarray(internals.view_of(joined)), 0
        for position in positions:
            shape = internals.shape_of(tensors[position])
            arrays[position] = elements[start : (start := start + math.prod(shape))].reshape(shape)
    return [arrays[position] for position in range(len(tensors))]


def sampled(tensor: TfTensor) -> TfTensor:
    """Take the elements that stand for the tensor in an estimate of its movement."""
    size = math.prod(internals.shape_of(tensor))
    bounds = (_index([number]) for number in (0, size, stride_for(size)))
    return _run("StridedSlice", _flat(tensor), *bounds, Index=_INDEX)


def difference(before: TfTensor, after: TfTensor) -> TfTensor:
    """Subtract on the device of `after`, in float32 or wider."""
    return _run("Sub", _wide(after), _wide(beside(after, before)))


def summed_rows(values: TfTensor, rows: TfTensor, length: int | None) -> TfTensor:
    """Add up the values that belong to the same row. If all `length` rows occur, they come in their order."""
    rows = _flat(beside(values, rows))
    with tf.device(values.backing_device):
        distinct, places = internals.run_op("Unique", 2, [rows], ("T", internals.dtype_number(rows)))
    (count,) = internals.shape_of(distinct)
    segments = rows if count == length else places
    return _run("UnsortedSegmentSum", _wide(values), segments, _index(count), Tindices=internals.dtype_number(segments))


def _squares(tensor: TfTensor) -> TfTensor:
    half = _run("L2Loss", _magnitudes(tensor) if tensor.dtype.is_complex else _wide(tensor))
    return _run("AddV2", half, half)


def _scaled_squares(tensor: TfTensor) -> TfTensor:
    magnitudes = _flat(_magnitudes(tensor))
    largest = _run("Max", magnitudes, _index(0), Tidx=_INDEX)
    return _run("Pack", largest, _squares(_run("RealDiv", magnitudes, largest)), N=2)


REDUCTIONS = Reductions(_squares, _scaled_squares, fetch)


def _magnitudes(tensor: TfTensor) -> TfTensor:
    if tensor.dtype.is_complex:
        return _run("ComplexAbs", tensor, Tout=tensor.dtype.real_dtype.as_datatype_enum)
    return _run("Abs", _wide(tensor))


def _wide(tensor: TfTensor) -> TfTensor:
    """Convert to float32 unless the dtype is at least as wide. Not every device has float64."""
    if tensor.dtype in (tf.float32, tf.float64) or tensor.dtype.is_complex:
        return tensor
    with tf.device(tensor.backing_device):
        attrs = ("SrcT", internals.dtype_number(tensor), "DstT", tf.float32.as_datatype_enum)
        return internals.run_op("Cast", 1, [tensor], attrs)[0]


def _flat(tensor: TfTensor) -> TfTensor:
    return _run("Reshape", tensor, _index([-1]), Tshape=_INDEX)


def _index(value: Any) -> TfTensor:
    with tf.device(HOST):
        return internals.plain_constant(np.array(value, np.int32))


def _run(op: str, first: TfTensor, *others: TfTensor, **attrs: Any) -> TfTensor:
    """Run an op with one result on the device of its first input, whose dtype is the op's `T`."""
    named = (part for pair in attrs.items() for part in pair)
    with tf.device(first.backing_device):
        return internals.run_op(op, 1, [first, *others], ("T", internals.dtype_number(first), *named))[0]
