"""Statistics with their details, for tensors that will not be there when someone asks.

They lack only the histogram, which costs more than all the rest together.
"""

from __future__ import annotations

import math
from collections import defaultdict
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gradviz.trace.stats import MOST_BAD_ROWS, Array, Details, Index, Stats, norm_from_scaled, norm_of

_HOST_PIECE = 2**16  # elements that fit in the cache
_DEVICE_PIECE = 2**22  # elements, so that the temporaries are small beside a large tensor
_MOST_WAITING = 256  # tensors


def summary_on_host(array: Array) -> Stats:
    """Measure an array that may change afterwards. One with NaN or Inf gets every detail."""
    flat = array.ravel("K")  # no copy for a transposed array
    norm = norm_of(flat)
    if not math.isfinite(norm) or not flat.size or flat.dtype.kind == "c":
        return in_full(array)
    zeros = negatives = 0
    first_zero = first_negative = None
    low, high, total = math.inf, -math.inf, 0.0
    for start in range(0, flat.size, _HOST_PIECE):
        piece = flat[start : start + _HOST_PIECE]
        least, most = float(piece.min()), float(piece.max())
        low, high = min(low, least), max(high, most)
        total += float(piece.sum(dtype=np.float64 if max(-least, most) > 1e30 else None))
        if least <= 0 <= most:
            zeros += int(np.count_nonzero(is_zero := piece == 0))
            first_zero = start + int(is_zero.argmax()) if zeros and first_zero is None else first_zero
        if least < 0:
            negatives += int(np.count_nonzero(is_negative := piece < 0))
            first_negative = start + int(is_negative.argmax()) if first_negative is None else first_negative
    firsts = (_index(at, array.shape) if array.flags.c_contiguous else None for at in (first_zero, first_negative))
    mean = min(max(total / flat.size, low), high)
    details = Details(flat.size, 0, 0, zeros, negatives, low, high, mean, None, next(firsts), next(firsts), ())
    return Stats(array.shape, norm, details)


def in_full(array: Array) -> Stats:
    """Measure an array that may change afterwards, with its histogram."""
    stats = Stats.of(array)
    return Stats(stats.shape, stats.norm, stats.details)


class DeviceSummaries:
    """Reduces each tensor to a few numbers on its device, which wait there to be fetched together."""

    def __init__(self) -> None:
        self._waiting: dict[object, list[tuple[Stats, Tensor, Tensor]]] = defaultdict(list)

    def add(self, stats: Stats, tensor: Tensor) -> None:
        """Have the next `flush` fill in `stats` from a dense tensor that is not empty. The tensor is not held."""
        tensor = tensor.abs() if tensor.is_complex() else tensor
        flat = tensor.reshape(-1)
        reals, counts = zip(*map(_reduced, flat.split(_DEVICE_PIECE)), strict=True)
        waiting = self._waiting[tensor.device, reals[0].dtype]
        waiting.append((stats, torch.stack(reals), torch.cat([*counts, _bad_rows(tensor)])))
        if len(waiting) >= _MOST_WAITING:
            self.flush()

    def flush(self) -> None:
        """Complete the statistics, with two transfers for each device and precision."""
        for waiting in self._waiting.values():
            reals = iter(torch.cat([each for _, each, _ in waiting]).tolist())
            counts = iter(torch.cat([each for _, _, each in waiting]).tolist())
            for stats, its_reals, its_counts in waiting:
                _fill_in(
                    stats, [next(reals) for _ in its_reals.unbind()], [next(counts) for _ in range(len(its_counts))]
                )
        self._waiting.clear()


def _reduced(piece: Tensor) -> tuple[Tensor, Tensor]:
    """Give the range, scale, scaled sum and scaled norm of the finite elements, and the counts and first positions."""
    wide = piece if piece.dtype is torch.float64 else piece.float()
    finite = wide.nan_to_num(0.0, 0.0, 0.0)
    is_bad = finite != wide
    masks = torch.stack([is_bad, wide == 0, wide < 0, wide != wide])
    counts = torch.cat([masks.sum(1), masks[:3].view(torch.uint8).argmax(1)])
    low, high = wide.masked_fill(is_bad, math.inf).min(), wide.masked_fill(is_bad, -math.inf).max()
    scale = torch.maximum(-low, high).clamp(min=torch.finfo(wide.dtype).tiny)
    scaled = finite.div_(scale)
    return torch.stack([low, high, scale, scaled.sum(), torch.linalg.vector_norm(scaled)]), counts


def _bad_rows(tensor: Tensor) -> Tensor:
    """Give the number of positions on the first axis that hold NaN or Inf, and then the first few."""
    if not tensor.ndim or not tensor.is_floating_point():
        return torch.zeros(1, dtype=torch.int64, device=tensor.device)
    axes = tuple(range(1, tensor.ndim))
    is_bad = ~(tensor.amax(axes).isfinite() & tensor.amin(axes).isfinite() if axes else tensor.isfinite())
    running = is_bad.cumsum(0)
    wanted = torch.arange(1, MOST_BAD_ROWS + 1, device=tensor.device)
    return torch.cat([running[-1:], torch.searchsorted(running, wanted)])


def _fill_in(stats: Stats, reals: list[list[float]], numbers: list[int]) -> None:
    """Combine what `_reduced` gave for each piece, and what `_bad_rows` gave."""
    width = 7
    counts = [numbers[at * width : (at + 1) * width] for at in range(len(reals))]
    bad_row_count, *bad_rows = numbers[len(reals) * width :]
    bad, zeros, negatives, nans = (sum(piece[column] for piece in counts) for column in range(4))

    def first(column: int) -> Index | None:
        found = (at * _DEVICE_PIECE + piece[4 + column] for at, piece in enumerate(counts) if piece[column])
        return _index(next(found, None), stats.shape)

    lows, highs, scales, sums, norms = zip(*reals, strict=True)
    largest, finite = max(scales), stats.size - bad
    squares = sum((scale / largest * norm) ** 2 for scale, norm in zip(scales, norms, strict=True))
    stats.norm = math.nan if nans else math.inf if bad else norm_from_scaled(largest, squares)
    mean = sum(total / finite * scale for scale, total in zip(scales, sums, strict=True)) if finite else None
    low, high = (min(lows), max(highs)) if finite else (None, None)
    places: Any = (first(0), first(1), first(2), (), tuple(bad_rows[:bad_row_count]), bad_row_count)
    stats._details = Details(stats.size, nans, bad - nans, zeros, negatives, low, high, mean, *places)


def _index(position: int | None, shape: Index) -> Index | None:
    return None if position is None else tuple(map(int, np.unravel_index(position, shape)))
