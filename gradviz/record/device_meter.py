"""Statistics of tensors on an accelerator: reduced there, and fetched for many tensors with one wait."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gradviz.trace.stats import MOST_KEPT, Array, Details, Index, Stats, norm_from_scaled, norm_from_squares, norm_of

_MOST_WAITING_BYTES = 2**26  # of tensors that stay alive only until their norms are fetched
_MOST_WAITING = 4096  # tensors
PIECE = 2**24  # elements: float32 counts exactly up to here


@dataclass(frozen=True, slots=True)
class Reductions:
    """How a backend reduces a tensor on its device. Only `fetch` waits for the device."""

    squares: Callable[[Any], Any]  # a scalar: the sum of the squared magnitudes, in float32 or wider
    scaled_squares: Callable[[Any], Any]  # a pair: about the largest magnitude, and `squares` after dividing by it
    fetch: Callable[[Sequence[Any]], Sequence[Array]]  # copies tensors to the host
    # For `summarise`, given whether a histogram is wanted: a matrix with a row for each `PIECE` of elements. A row has
    # the whole tensor's minimum and maximum, then the piece's sum, its number of zeros and the position of the first,
    # the same two for negatives, and last its histogram if that is wanted. Without it, the elements are fetched.
    outline: Callable[[Any, bool], Any] | None = None


class DeviceStats(Stats):
    """Statistics whose norm is fetched when it is first read, with those of all other tensors that are waiting.

    The elements of a large tensor are fetched only for `details`.
    """

    __slots__ = ("_is_shrunk", "_meter", "_norm", "_outline", "_size", "_tensor")

    def __init__(self, meter: DeviceMeter, tensor: Any, shape: Index, size: int) -> None:
        self.shape, self._details, self._elements = shape, None, None
        self._meter = meter
        self._tensor = tensor
        self._size = size  # of the tensor, which for a sparse one is less than that of the shape
        self._norm: float | None = None
        self._is_shrunk = False
        self._outline: Any = None  # on the device, until the next flush

    @property
    def norm(self) -> float:
        if self._norm is None:
            self._meter.flush()
        assert self._norm is not None
        return self._norm

    @norm.setter
    def norm(self, norm: float) -> None:
        self._norm = norm
        if self._is_shrunk:
            self.shrink()

    @property
    def details(self) -> Details | None:
        if self._norm is None or self._outline is not None:
            self._meter.flush()
        self._fetch_elements()
        return super().details

    def shrink(self) -> Stats:
        """Let go of the tensor, as soon as its norm has been fetched."""
        self._is_shrunk = True
        if self._norm is None or self._outline is not None:
            return self
        if not self.is_finite:
            self._fetch_elements()
        self._tensor = None
        return super().shrink()

    def summarise(self, with_histogram: bool) -> Stats:
        """Have the device compute the details, and let go of the tensor at the next flush."""
        outline = self._meter.reductions.outline
        if self._tensor is None or self._size <= MOST_KEPT or self._outline is not None:
            return self
        if outline is None:
            self._meter.flush()
            self._fetch_elements()
            return super().summarise(with_histogram)
        self._outline = outline(self._tensor, with_histogram)
        self._meter.outlined.append(self)
        return self

    def _take_outline(self, rows: Array) -> None:
        """Build the details from the fetched outline. A NaN, an Inf or an overflow takes the elements themselves."""
        self._outline = None
        if not (self.is_finite and np.isfinite(rows).all()):
            self._fetch_elements()
            super().summarise(with_histogram=True)
            return
        low, high = rows[0, :2].tolist()
        total, zeros, _, negatives, _, *bins = rows[:, 2:].sum(axis=0, dtype=np.float64).tolist()

        def first(column: int) -> Index | None:
            pieces = np.flatnonzero(rows[:, column])
            if not len(pieces) or tuple(self._tensor.shape) != self.shape:
                return None
            return tuple(map(int, np.unravel_index(pieces[0] * PIECE + int(rows[pieces[0], column + 1]), self.shape)))

        histogram = (self._size,) if bins and low == high else tuple(map(int, bins))
        counts, mean = (self._size, 0, 0, int(zeros), int(negatives)), total / self._size
        self._details = Details(*counts, low, high, mean, None, first(3), first(5), histogram)
        self._tensor = None

    def _fetch_elements(self) -> None:
        if self._tensor is not None:
            self._elements, self._tensor = self._meter.reductions.fetch([self._tensor])[0], None


class DeviceMeter:
    """Measures tensors that nobody will change. Call `flush` before the last of them should be let go."""

    def __init__(self, reductions: Reductions, fetches_small: bool = True) -> None:
        """With `fetches_small` a small tensor comes to the host whole, so that its details outlast it."""
        self.reductions = reductions
        self._most_fetched = MOST_KEPT if fetches_small else 0
        self._waiting: list[tuple[DeviceStats, Any]] = []  # with what to fetch: a small tensor, or a sum of squares
        self._waiting_bytes = 0
        self.outlined: list[DeviceStats] = []  # whose outlines are waiting

    def measure(self, tensor: Any, itemsize: int, shape: Index | None = None) -> Stats:
        """Start to measure a tensor. `shape` is that of the sparse tensor whose values it holds."""
        if self._waiting_bytes > _MOST_WAITING_BYTES or len(self._waiting) >= _MOST_WAITING:
            self.flush()
        size = math.prod(tensor.shape)
        stats = DeviceStats(self, tensor, tuple(tensor.shape) if shape is None else shape, size)
        self._waiting.append((stats, tensor if size <= self._most_fetched else self.reductions.squares(tensor)))
        self._waiting_bytes += size * itemsize
        return stats

    def flush(self) -> None:
        """Complete all norms with one wait, and with a second if any squares left the range that can be trusted."""
        reductions, doubtful = self.reductions, []
        outlined = [stats for stats in self.outlined if stats._outline is not None]
        wanted = [*(each for _, each in self._waiting), *(stats._outline for stats in outlined)]
        arrays = reductions.fetch(wanted) if wanted else ()
        for (stats, _), array in zip(self._waiting, arrays, strict=False):
            if stats._norm is not None:  # an earlier flush was interrupted
                continue
            if stats._size <= self._most_fetched:
                stats._elements, stats._tensor = array, None
                stats.norm = norm_of(array)
            elif (norm := norm_from_squares(float(array))) is not None:
                stats.norm = norm
            else:
                doubtful.append(stats)
        pairs = reductions.fetch([reductions.scaled_squares(stats._tensor) for stats in doubtful]) if doubtful else ()
        for stats, (scale, squares) in zip(doubtful, pairs, strict=True):
            stats.norm = norm_from_scaled(float(scale), float(squares))
        for stats, rows in zip(outlined, arrays[len(self._waiting) :], strict=True):
            stats._take_outline(rows)
        self._waiting, self._waiting_bytes, self.outlined = [], 0, []
