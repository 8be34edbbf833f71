"""Statistics of tensors. On an accelerator they are computed there, and fetched for many tensors at once."""

from __future__ import annotations

import math
import weakref
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gradviz.backends.torch import internals
from gradviz.backends.torch.allocator import ALLOCATOR
from gradviz.backends.torch.shard_internals import local_part
from gradviz.backends.torch.summaries import DeviceSummaries
from gradviz.record.failures import describe
from gradviz.record.movement import distance_between, stride_for
from gradviz.trace.stats import MOST_KEPT, Array, Details, Stats, norm_of

_READ_DIRECTLY = frozenset({torch.float32, torch.float64})
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_TRUSTED_NORMS = (1e-12, 1e18)  # outside, a sum of squares in float32 may have under- or overflowed
_MOST_WAITING_BYTES = 2**23  # of a device's gradients that are kept alive until their norms are fetched
_SMALL = 4096  # elements: up to here, a call costs more than the arithmetic
MOST_BATCHED = 512  # small tensors that are measured in one call


def carries_gradient(tensor: Tensor) -> bool:
    return bool(tensor.dtype.is_floating_point or tensor.dtype.is_complex)


def on_host(tensor: Tensor) -> Array:
    """Give the elements as an array, in a dtype that NumPy has. It may share the tensor's memory."""
    tensor = local_part(tensor)
    if tensor.dtype.is_floating_point and tensor.dtype not in _READ_DIRECTLY:
        tensor = tensor.float()
    return (tensor if tensor.layout is torch.strided else tensor.to_dense()).numpy(force=True)  # type: ignore[no-any-return]


def is_ordinary(tensor: Tensor) -> bool:
    """Say whether its elements lie in a storage, unlike those of a sparse, quantised or meta tensor, or a wrapper."""
    if type(tensor) not in _PLAIN_TYPES or tensor.layout is not torch.strided:
        return False
    return not (tensor.is_meta or tensor.is_nested or tensor.is_quantized) and len(internals.layers_of(tensor)) == 1


def _is_dense(tensor: Tensor | None) -> bool:
    return tensor is not None and is_ordinary(tensor) and tensor.is_floating_point()


def sample_tensors(tensors: Sequence[Tensor | None]) -> list[Array | None]:
    """Fetch a sample of each tensor's elements, with one transfer for each device and dtype."""
    samples: list[Array | None] = [None] * len(tensors)
    groups: dict[object, dict[int, Tensor]] = defaultdict(dict)
    with internals.unseen(), torch.no_grad():
        for position, tensor in enumerate(map(local_part, tensors)):
            if tensor is not None and _is_dense(tensor):
                groups[tensor.device, tensor.dtype][position] = tensor.reshape(-1)[:: stride_for(tensor.numel())]
        for group in groups.values():
            elements = on_host(torch.cat(list(group.values()))).astype(np.float64)
            ends = np.cumsum([len(part) for part in group.values()])
            for position, sample in zip(group, np.split(elements, ends[:-1]), strict=True):
                samples[position] = sample
    return samples


def distances(pairs: Sequence[tuple[Tensor, Tensor]]) -> list[float | None]:
    """Compute the norm of each pair's difference, on the device that holds it."""
    meter = Meter()
    found: list[Stats | None] = []
    for before, after in pairs:
        if not (_is_dense(before) and _is_dense(after)):
            found.append(None)
        elif Meter.reads_directly(before) and Meter.reads_directly(after):
            found.append(Stats((), distance_between(on_host(before), on_host(after))))
        else:
            found.append(meter.measure(after.detach().to(before.device) - before))
    meter.flush()
    return [None if stats is None else stats.norm for stats in found]


class _WidenedLater(Stats):
    """Statistics of a tensor in a dtype that NumPy lacks. It is converted again for `details`, and not kept twice."""

    __slots__ = ("_tensor",)

    def __init__(self, shape: tuple[int, ...], tensor: Tensor) -> None:
        super().__init__(shape, norm_of(on_host(tensor)))
        self._tensor: Tensor | None = tensor

    @property
    def details(self) -> Details | None:
        if self._tensor is not None:
            with internals.unseen():
                self._elements, self._tensor = on_host(self._tensor), None
        return super().details

    def shrink(self) -> Stats:
        self._tensor = None
        return super().shrink()


def is_small(tensor: Tensor) -> bool:
    """Say whether the tensor is best measured in a batch with others of its shape."""
    return internals.is_plain_float32(tensor) and tensor.numel() <= _SMALL


def stacked(tensors: Sequence[Tensor]) -> tuple[Array, list[float]]:
    """Copy small tensors of one shape into one array, and compute the norm of each."""
    with internals.unseen(), torch.set_grad_enabled(False):
        arrays = torch.stack(tensors).numpy(force=True)
    rows = arrays.reshape(len(arrays), -1)
    # No square of a float32 under- or overflows in float64.
    return arrays, np.sqrt(np.einsum("ij,ij->i", rows, rows, dtype=np.float64)).tolist()


def each_of(arrays: Array) -> Iterable[Array]:
    """Split a stack into its arrays. Plain iteration would turn those without axes into NumPy scalars."""
    return arrays if arrays.ndim > 1 else [row.reshape(()) for row in arrays[:, None]]


class _Batch:
    """Small tensors of one shape on the CPU, which are measured together."""

    __slots__ = ("shape", "stats", "tensors")

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.shape = shape
        self.stats: list[Stats] = []
        self.tensors: list[Tensor] = []

    def complete(self, is_lasting: bool) -> None:
        arrays, norms = stacked(self.tensors)
        is_whole = is_lasting or math.prod(self.shape) <= MOST_KEPT or not math.isfinite(sum(norms))
        for stats, norm, elements in zip(self.stats, norms, each_of(arrays), strict=True):
            stats.norm = norm
            stats._elements = elements if is_whole else None


class Meter:
    """Measures tensors, many at a time. With `is_lasting` it keeps even the large ones, for details."""

    def __init__(self, is_lasting: bool = False) -> None:
        self._is_lasting = is_lasting
        self._batches: dict[Any, _Batch] = {}  # by shape
        self._batched: dict[int, Stats] = {}  # by the tensor's id: a gradient comes by again at the edge's other end
        self._waiting: dict[object, list[tuple[Stats, Tensor, Tensor]]] = defaultdict(list)
        self._last: tuple[weakref.ref[Any], int | None, Stats | None] | None = None  # the same for a large one
        self._waiting_bytes = 0
        self._norms: dict[tuple[int, int], tuple[weakref.ref[Any], int | None, float]] = {}

    def measure(self, tensor: Tensor) -> Stats | None:
        """Return statistics that are complete after the next `flush`. None for a tensor without numbers."""
        key = id(tensor)
        if key in self._batched:
            return self._batched[key]
        if internals.is_plain_float32(tensor):
            if len(self._batched) >= MOST_BATCHED:
                self._flush_batches()
            batch = self._batches.get(shape := tensor.shape)
            if batch is None and tensor.numel() <= _SMALL:
                batch = self._batches[shape] = _Batch(tuple(shape))
            if batch is not None:
                stats = self._batched[key] = Stats(batch.shape, math.nan)
                batch.stats.append(stats)
                batch.tensors.append(tensor)
                return stats
        with internals.unseen():
            version = internals.version_of(tensor)
            last = self._last
            if last is not None and last[0]() is tensor and last[1] == version:
                return last[2]
            try:
                measured = self._measure(local_part(internals.layers_of(tensor)[-1]))
            except (RuntimeError, TypeError) as error:
                if ALLOCATOR.has_refused(describe(error)):  # None would pass for a gradient that did not come
                    raise
                return None  # nested and quantised tensors, and wrappers
        self._last = weakref.ref(tensor), version, measured
        return measured

    def of_source(self, gradient: Tensor) -> Stats | None:
        """Measure a parameter's gradient.

        One without numbers gets a norm of 1, so that it does not count as missing.
        """
        return None if gradient is None else self.measure(gradient) or Stats(tuple(gradient.shape), 1.0)

    def flush(self) -> None:
        """Complete all statistics, with one transfer for each device and dtype, and two more if any is in doubt.

        Call it before the user's code gets a gradient that it may edit in place.
        """
        self._flush_batches()
        if not self._waiting:
            return
        waiting, self._waiting = self._waiting, defaultdict(list)
        self._waiting_bytes = 0
        summaries = DeviceSummaries()
        with internals.unseen():
            for entries in waiting.values():
                fetched, start = on_host(torch.cat([wanted for _, _, wanted in entries])), 0
                for stats, tensor, wanted in entries:
                    self._complete(stats, tensor, fetched[start : start + len(wanted)], summaries)
                    start += len(wanted)
            summaries.flush()

    def _flush_batches(self) -> None:
        batches, self._batches = self._batches, {}
        self._batched = {}
        self._last = None
        self._norms = {}
        for batch in batches.values():
            batch.complete(self._is_lasting)

    def _measure(self, tensor: Tensor) -> Stats | None:
        shape = tuple(tensor.shape)
        if tensor.layout is not torch.strided:
            tensor = internals.sparse_values(tensor.detach())
        if tensor.is_meta or internals.storage_key(tensor) is None:
            return None
        if self._is_lasting and tensor.is_cpu and not self.reads_directly(tensor):
            return _WidenedLater(shape, tensor.detach())
        if not self.reads_directly(tensor):
            return self._enqueue(shape, tensor)
        array = tensor.numpy(force=True)
        if array.size <= MOST_KEPT:
            return Stats(shape, norm_of(array), elements=array.copy())
        flat = array.ravel("K")  # no copy for a transposed tensor
        stats = Stats(shape, self._norm(tensor, array, flat), elements=array)
        return stats if self._is_lasting else stats.shrink()

    @staticmethod
    def reads_directly(tensor: Tensor) -> bool:
        """Say whether NumPy can work on the tensor's own memory, and quickly."""
        return bool(tensor.is_cpu and (tensor.dtype in _READ_DIRECTLY or not tensor.dtype.is_floating_point))

    def _norm(self, tensor: Tensor, array: Array, flat: Array) -> float:
        """Compute a large tensor's norm once, although the same memory comes by again in views and at an edge's end."""
        if flat.size < _SMALL or flat.base is None or array.dtype.kind != "f":
            return norm_of(flat)
        key = (tensor.data_ptr(), flat.nbytes)
        version = internals.version_of(tensor)
        known = self._norms.get(key)
        if known is None or (other := known[0]()) is None or not known[1] == version == internals.version_of(other):
            known = (weakref.ref(tensor), version, norm_of(flat))
        self._norms[key] = (weakref.ref(tensor), version, known[2])
        return known[2]

    def _enqueue(self, shape: tuple[int, ...], tensor: Tensor) -> Stats:
        """Start to measure a tensor that NumPy cannot read. While it is held, autograd adds to it only in a copy."""
        if self._waiting_bytes > _MOST_WAITING_BYTES:
            self.flush()
        stats, elements = Stats(shape, math.nan), tensor.detach()
        if elements.numel() > MOST_KEPT:
            wide = elements if elements.is_floating_point() or elements.is_complex() else elements.float()
            dtype = None if wide.dtype in _READ_DIRECTLY or wide.is_complex() else torch.float32
            elements = torch.stack([torch.linalg.vector_norm(wide, order, dtype=dtype) for order in (2, math.inf)])
        self._waiting[elements.device, elements.dtype].append((stats, tensor, elements.reshape(-1)))
        self._waiting_bytes += tensor.nbytes
        return stats

    def _complete(self, stats: Stats, tensor: Tensor, fetched: Array, summaries: DeviceSummaries) -> None:
        """Take what was fetched: a small tensor's elements, or a large one's norm and largest magnitude."""
        if tensor.numel() <= MOST_KEPT:
            stats.norm, stats._elements = norm_of(fetched), fetched.reshape(tensor.shape).copy()
        elif fetched[1] == 0 or _TRUSTED_NORMS[0] < fetched[0] < _TRUSTED_NORMS[1]:
            stats.norm = float(fetched[0])
        elif tensor.is_cpu or tuple(tensor.shape) != stats.shape:
            stats._elements = on_host(tensor.detach())
            stats.norm = norm_of(stats._elements)
            stats.shrink()
        else:  # it has NaN or Inf, or its squares may have under- or overflowed
            summaries.add(stats, tensor.detach())
