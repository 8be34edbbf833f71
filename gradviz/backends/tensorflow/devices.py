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
from gradviz.record.device_meter import PIECE, Reductions
from gradviz.record.movement import stride_for
from gradviz.trace.stats import HISTOGRAM_BINS, MOST_KEPT, Array

HOST = "/device:CPU:0"
_INDEX: int = tf.int32.as_datatype_enum
_LONG: int = tf.int64.as_datatype_enum


def is_on_host(tensor: TfTensor) -> bool:
    """Say whether NumPy can read the tensor in place."""
    return "device:CPU:" in tensor.backing_device


def to_host(tensor: TfTensor) -> TfTensor:
    """Copy a tensor of numbers from an accelerator to main memory. Any other is returned as it is."""
    stays = tensor is None or is_on_host(tensor) or not tensor.dtype.is_numpy_compatible
    return tensor if stays else internals.copy_to(tensor, HOST)


def all_to_host(tensors: Sequence[TfTensor]) -> list[TfTensor]:
    """Copy tensors of numbers to main memory, the small ones together."""
    small = {at: each for at, each in enumerate(tensors) if internals.element_count(each) <= MOST_KEPT}
    arrays = dict(zip(small, fetch(list(small.values())), strict=True))
    return [_constant(arrays[at], each.dtype) if at in arrays else to_host(each) for at, each in enumerate(tensors)]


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
        joined = _joined([_flat(tensors[position]) for position in positions])
        elements, start = np.asarray(internals.view_of(joined)), 0
        for position in positions:
            shape = internals.shape_of(tensors[position])
            arrays[position] = elements[start : (start := start + math.prod(shape))].reshape(shape)
    return [arrays[position] for position in range(len(tensors))]


def sampled(tensor: TfTensor) -> TfTensor:
    """Take the elements that stand for the tensor in an estimate of its movement."""
    size = math.prod(internals.shape_of(tensor))
    return _sliced(_flat(tensor), 0, size, stride_for(size))


def gathered(table: TfTensor, indices: TfTensor, batch_axes: int) -> TfTensor:
    """Take rows of a tensor as `ResourceGather` takes them of a variable."""
    types = ("Tparams", internals.dtype_number(table), "Tindices", internals.dtype_number(indices), "Taxis", _INDEX)
    return internals.run_op("GatherV2", 1, [table, indices, _constant(batch_axes)], ("batch_dims", batch_axes, *types))[
        0
    ]


def blank(shape: tuple[int, ...], dtype: Any, device: str) -> TfTensor:
    """Make a tensor whose elements are never written, for code that reads only its shape."""
    with tf.device(device):
        return internals.run_op("Empty", 1, [_constant(shape)], ("dtype", dtype.as_datatype_enum, "init", False))[0]


def difference(before: TfTensor, after: TfTensor) -> TfTensor:
    """Subtract on the device of `after`, in float32 or wider."""
    return _run("Sub", _wide(after), _wide(beside(after, before)))


def summed_rows(values: TfTensor, rows: TfTensor, length: int | None) -> TfTensor:
    """Add up the values that belong to the same row. If all `length` rows occur, they come in their order."""
    rows = _flat(beside(values, rows))
    with tf.device(values.backing_device):
        distinct, places = internals.run_op("Unique", 2, [rows], ("T", internals.dtype_number(rows), "out_idx", _INDEX))
    (count,) = internals.shape_of(distinct)
    segments = rows if count == length else places
    return _run(
        "UnsortedSegmentSum", _wide(values), segments, _constant(count), Tindices=internals.dtype_number(segments)
    )


def _squares(tensor: TfTensor) -> TfTensor:
    half = _run("L2Loss", _magnitudes(tensor) if tensor.dtype.is_complex else _wide(tensor))
    return _run("AddV2", half, half)


def _scaled_squares(tensor: TfTensor) -> TfTensor:
    magnitudes = _flat(_magnitudes(tensor))
    largest = _reduced("Max", magnitudes)
    return _run("Pack", largest, _squares(_run("RealDiv", magnitudes, largest)), N=2)


def _outline(tensor: TfTensor, with_histogram: bool) -> TfTensor:
    flat = _flat(_magnitudes(tensor) if tensor.dtype.is_complex else _wide(tensor))
    low, high = _reduced("Min", flat), _reduced("Max", flat)
    rows = []
    for start in range(0, internals.shape_of(flat)[0], PIECE):
        piece = _sliced(flat, start, start + PIECE, 1)
        row = [low, high, _reduced("Sum", piece)]
        for comparison in ("Equal", "Less"):
            mask = _cast(_run(comparison, piece, _constant(0, flat.dtype)), flat.dtype)
            row += [_reduced("Sum", mask), _cast(_reduced("ArgMax", mask, output_type=_LONG), flat.dtype)]
        parts = [_run("Pack", *row, N=len(row)), *([_histogram(piece, low, high)] if with_histogram else [])]
        rows.append(_joined(parts))
    return _run("Pack", *rows, N=len(rows))


def _histogram(piece: TfTensor, low: TfTensor, high: TfTensor) -> TfTensor:
    shares = _run("DivNoNan", _run("Sub", piece, low), _run("Sub", high, low))
    scaled = _run("Mul", shares, _constant(HISTOGRAM_BINS, piece.dtype))
    # The bound is set on integers, since a NaN becomes any of them. Negative bins are dropped.
    bins = _run("Minimum", _cast(scaled, tf.int64), _constant(HISTOGRAM_BINS - 1, tf.int64))
    return _run("UnsortedSegmentSum", _run("OnesLike", piece), bins, _constant(HISTOGRAM_BINS), Tindices=_LONG)


REDUCTIONS = Reductions(_squares, _scaled_squares, fetch, _outline)


def _magnitudes(tensor: TfTensor) -> TfTensor:
    if tensor.dtype.is_complex:
        return _run("ComplexAbs", tensor, Tout=tensor.dtype.real_dtype.as_datatype_enum)
    return _run("Abs", _wide(tensor))


def _wide(tensor: TfTensor) -> TfTensor:
    """Convert to float32 unless the dtype is at least as wide. Not every device has float64."""
    return tensor if tensor.dtype in (tf.float32, tf.float64) or tensor.dtype.is_complex else _cast(tensor, tf.float32)


def _cast(tensor: TfTensor, dtype: Any) -> TfTensor:
    with tf.device(tensor.backing_device):
        attrs = ("SrcT", internals.dtype_number(tensor), "DstT", dtype.as_datatype_enum)
        return internals.run_op("Cast", 1, [tensor], attrs)[0]


def _flat(tensor: TfTensor) -> TfTensor:
    return _run("Reshape", tensor, _constant([-1]), Tshape=_INDEX)


def _sliced(vector: TfTensor, *bounds: int) -> TfTensor:
    return _run("StridedSlice", vector, *(_constant([each], tf.int64) for each in bounds), Index=_LONG)


def _joined(parts: Sequence[TfTensor]) -> TfTensor:
    return parts[0] if len(parts) == 1 else _run("ConcatV2", *parts, _constant(0), N=len(parts), Tidx=_INDEX)


def _reduced(op: str, vector: TfTensor, **attrs: Any) -> TfTensor:
    return _run(op, vector, _constant(0), Tidx=_INDEX, **attrs)


def _constant(value: Any, dtype: Any = tf.int32) -> TfTensor:
    with tf.device(HOST):
        return internals.plain_constant(np.array(value, dtype.as_numpy_dtype))


def _run(op: str, first: TfTensor, *others: TfTensor, **attrs: Any) -> TfTensor:
    """Run an op with one result on the device of its first input, whose dtype is the op's `T`."""
    named = (part for pair in attrs.items() for part in pair)
    with tf.device(first.backing_device):
        return internals.run_op(op, 1, [first, *others], ("T", internals.dtype_number(first), *named))[0]
