"""Statistics of one tensor: a norm for all of them, and details only for those that someone asks about."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Index = tuple[int, ...]

MOST_KEPT = 512  # elements: a tensor of this size stays whole after `shrink`
HISTOGRAM_BINS = 12
MOST_BAD_ROWS = 8
# Inside this range a sum of squares in float32 has neither overflowed nor lost its small terms.
_TRUSTED_SQUARES = (1e-24, 1e36)
_CHEAP_TO_WIDEN = 4096  # elements
_PIECE = 2**16  # elements that are worked on at a time, so that no temporary is as large as a tensor
_LARGEST_FLOAT = float(np.finfo(np.float64).max)
_EPSILONS = {"float16": 1e-3, "bfloat16": 8e-3, "float32": 1.2e-7, "complex64": 1.2e-7}
_DOUBLE_EPSILON = 2.2e-16
SINGULAR_ERROR = 0.1  # condition number × epsilon: beyond it, not even the first digit of an inverse is sure


@dataclass(frozen=True, slots=True)
class Details:
    """Counts and ranges over `examined` elements. Ranges cover the finite ones.

    These are fewer than all for a sparse tensor, and in a saved report that took a sample. A large tensor that was
    let go during the run may have no histogram.
    """

    examined: int
    nans: int
    infs: int
    zeros: int
    negatives: int
    minimum: float | None
    maximum: float | None
    mean: float | None
    first_bad: Index | None
    first_zero: Index | None
    first_negative: Index | None
    histogram: tuple[int, ...]
    bad_rows: tuple[int, ...] = ()  # the first few positions on the first axis that hold NaN or Inf
    bad_row_count: int = 0


class Stats:
    """What is known about a value or a gradient. `norm` is NaN if any element is, else Inf if any element is."""

    __slots__ = ("_details", "_elements", "norm", "shape")

    def __init__(self, shape: Index, norm: float, details: Details | None = None, elements: Array | None = None):
        self.shape = shape
        self.norm = norm
        self._details = details
        self._elements = elements

    @classmethod
    def of(cls, array: Array) -> Stats:
        """Measure an array that nobody will change. It stays referenced until `shrink`."""
        return cls(array.shape, norm_of(array), None, array)

    def rearranged(self, array: Array) -> Stats:
        """Give the statistics of the same elements in another shape or order, without measuring them again."""
        return Stats(array.shape, self.norm, None, array)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.norm)

    @property
    def has_nan(self) -> bool:
        return math.isnan(self.norm)

    @property
    def is_zero(self) -> bool:
        return self.norm == 0.0

    @property
    def details(self) -> Details | None:
        if self._details is None and self._elements is not None:
            self._details = _describe(self._elements, locate=self._elements.shape == self.shape)
            self._elements = None
        return self._details

    def shrink(self) -> Stats:
        """Let go of a large array. A healthy one leaves only its norm behind, a non-finite one its details too.

        Details cost several times what a norm does, and those of a sample would mislead.
        """
        if self._elements is not None and self._elements.size > MOST_KEPT:
            self._details = None if self.is_finite else self.details
            self._elements = None
        return self

    def summarise(self, with_histogram: bool) -> Stats:
        """Complete the details and let go of the elements. A histogram costs many times what the rest does."""
        if self._elements is not None:
            elements, self._elements = self._elements, None
            is_brief = not with_histogram and self.is_finite and elements.size > MOST_KEPT
            self._details = (_outline if is_brief else _describe)(elements, locate=elements.shape == self.shape)
        return self


def norm_of(array: Array) -> float:
    """Compute the Euclidean norm so that it is 0 only for all zeros, and finite whenever every element is."""
    if array.size <= _PIECE:
        return _norm_of_piece(_real(array).ravel())
    if array.dtype.char in "fd" and array.flags.forc:
        flat = array.ravel("K")
        if (norm := norm_from_squares(float(np.vdot(flat, flat)))) is not None:
            return norm
    return _norm_of_piece(np.array([_norm_of_piece(piece) for piece in _pieces(array)]))


def _norm_of_piece(flat: Array) -> float:
    squares = float(np.vdot(flat, flat))  # unlike `dot`, it gives no warning on overflow
    if (norm := norm_from_squares(squares)) is not None:
        return norm
    if flat.dtype == np.float32 and flat.size <= _CHEAP_TO_WIDEN:
        wide = flat.astype(np.float64)  # in which no square of a float32 under- or overflows
        return math.sqrt(np.vdot(wide, wide))
    largest = float(np.max(np.abs(flat), initial=0.0))
    if largest == 0.0 or not math.isfinite(largest):
        return largest
    scaled = flat.astype(np.float64) / largest
    return norm_from_scaled(largest, float(np.vdot(scaled, scaled)))


def norm_from_squares(squares: float) -> float | None:
    """Give the norm for a sum of squares in float32 or wider. None if the sum may have under- or overflowed."""
    is_trusted = _TRUSTED_SQUARES[0] < squares < _TRUSTED_SQUARES[1] or math.isnan(squares)
    return math.sqrt(squares) if is_trusted else None


def norm_from_scaled(scale: float, squares: float) -> float:
    """Give the norm of elements that have this sum of squares once they are divided by `scale`.

    A scale of 0 or Inf is the largest magnitude, and so is the norm.
    """
    return scale if scale == 0.0 or math.isinf(scale) else min(scale * math.sqrt(squares), _LARGEST_FLOAT)


def widened(array: Array) -> Array:
    """Convert an array to double precision."""
    return array.astype(np.complex128 if array.dtype.kind == "c" else np.float64)


def _real(array: Array) -> Array:
    if array.dtype.char in "fd":
        return array
    if array.dtype.kind == "c":
        return np.abs(array)
    return array.astype(np.float64 if array.dtype.kind in "iu" else np.float32)


def _pieces(array: Array) -> Iterable[Array]:
    """Go through the elements in their order, as real vectors. Each is valid until the next is asked for."""
    if array.size <= _PIECE:
        return [_real(array).ravel()]
    pieces: Any = np.nditer(array, ["external_loop", "buffered"], order="C", buffersize=_PIECE)
    return map(_real, pieces)


class _Tally:
    """Counts the elements of one sort, piece by piece, and notes where the first one is."""

    __slots__ = ("count", "first")

    def __init__(self) -> None:
        self.count = 0
        self.first: int | None = None

    def add(self, mask: Array, start: int) -> None:
        self.count += int(np.count_nonzero(mask))
        if self.count and self.first is None:
            self.first = start + int(np.argmax(mask))

    def index_in(self, shape: Index) -> Index | None:
        return None if self.first is None else tuple(int(i) for i in np.unravel_index(self.first, shape))


def _outline(array: Array, locate: bool) -> Details:
    """Give the details of finite elements without their histogram, in one quick pass."""
    zero, negative = _Tally(), _Tally()
    start, mean, low, high = 0, 0.0, math.inf, -math.inf
    with np.errstate(over="ignore", invalid="ignore"):
        for piece in _pieces(array):
            least, total = float(piece.min()), float(piece.sum())
            low, high = min(low, least), max(high, float(piece.max()))
            mean += total / array.size if math.isfinite(total) else float((widened(piece) / array.size).sum())
            if least <= 0:
                zero.add(piece == 0, start)
            if least < 0:
                negative.add(piece < 0, start)
            start += piece.size
    first_zero, first_negative = (each.index_in(array.shape) if locate else None for each in (zero, negative))
    return Details(array.size, 0, 0, zero.count, negative.count, low, high, mean, None, first_zero, first_negative, ())


def _describe(array: Array, locate: bool) -> Details:
    """Count and bound the elements. Without `locate` they do not lie as in the tensor, so no position is given."""
    array = np.asarray(array)
    bad, zero, negative = _Tally(), _Tally(), _Tally()
    bad_rows: list[int] = []
    start, nans, bad_row_count, last_bad_row, low, high = 0, 0, 0, -1, math.inf, -math.inf
    for piece in _pieces(array):
        is_bad = ~np.isfinite(piece)
        bad.add(is_bad, start)
        zero.add(piece == 0, start)
        negative.add(piece < 0, start)
        finite = piece
        if is_bad.any():
            finite = piece[~is_bad]
            nans += int(np.count_nonzero(np.isnan(piece)))
            if locate and array.ndim:
                rows = (start + np.flatnonzero(is_bad)) // (array.size // len(array))
                new_rows = rows[np.diff(rows, prepend=last_bad_row) > 0]
                bad_rows += new_rows[: MOST_BAD_ROWS - len(bad_rows)].tolist()
                bad_row_count, last_bad_row = bad_row_count + len(new_rows), int(rows[-1])
        if finite.size:
            low, high = min(low, float(finite.min())), max(high, float(finite.max()))
        start += piece.size
    finite_count = array.size - bad.count
    mean, histogram = _distribution(array, finite_count, low, high) if finite_count else (None, ())
    return Details(
        examined=array.size,
        nans=nans,
        infs=bad.count - nans,
        zeros=zero.count,
        negatives=negative.count,
        minimum=low if finite_count else None,
        maximum=high if finite_count else None,
        mean=mean,
        first_bad=bad.index_in(array.shape) if locate else None,
        first_zero=zero.index_in(array.shape) if locate else None,
        first_negative=negative.index_in(array.shape) if locate else None,
        histogram=histogram,
        bad_rows=tuple(bad_rows),
        bad_row_count=bad_row_count,
    )


def _distribution(array: Array, count: int, low: float, high: float) -> tuple[float, tuple[int, ...]]:
    """Compute the mean and the histogram of the finite elements, given their number and their range."""
    half_width = high / 2 - low / 2  # halves cannot overflow
    if half_width == 0:
        return low, (count,)
    mean, counts = 0.0, np.zeros(HISTOGRAM_BINS, np.int64)
    for piece in _pieces(array):
        finite = (piece if count == array.size else piece[np.isfinite(piece)]).astype(np.float64)
        mean += float((finite / count).sum())
        bins = ((finite / 2 - low / 2) / half_width * HISTOGRAM_BINS).astype(np.intp)
        counts += np.bincount(np.minimum(bins, HISTOGRAM_BINS - 1), minlength=HISTOGRAM_BINS)
    return mean, tuple(counts.tolist())


def epsilon_of(dtype: str) -> float:
    return _EPSILONS.get(dtype, _DOUBLE_EPSILON)


def condition_number(matrices: Array) -> float | None:
    """Compute the worst condition number of a batch of square matrices. Inf if one is singular, None if unknown."""
    wide = widened(matrices)
    if wide.ndim < 2 or wide.size == 0 or wide.shape[-1] != wide.shape[-2] or not np.isfinite(wide).all():
        return None
    singular_values = np.linalg.svd(wide, compute_uv=False)
    if (singular_values[..., -1] == 0).any():
        return math.inf
    with np.errstate(over="ignore"):
        return float(np.max(singular_values[..., 0] / singular_values[..., -1]))
