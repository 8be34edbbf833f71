"""Statistics with their details, computed on a device for tensors that will not be there when someone asks.

They lack only the histogram, for which the range would have to be fetched first.
"""

from __future__ import annotations

import math
from collections import defaultdict
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from gradviz.trace.stats import MOST_BAD_ROWS, Details, Index, Stats, norm_from_scaled

_PIECE = 2**22  # elements, so that the temporaries are small beside a large tensor
_COUNTS = 7  # whole numbers for each piece: four counts, and three first positions
_MOST_WAITING = 256  # tensors


class DeviceSummaries:
    """Reduces each tensor to a few numbers on its device, which wait there to be fetched together."""

    def __init__(self) -> None:
        self._waiting: dict[object, list[tuple[Stats, Tensor, Tensor]]] = defaultdict(list)

    def add(self, stats: Stats, tensor: Tensor) -> None:
        """Have the next `flush` fill in `stats` from a dense tensor that is not empty. The tensor is not held."""
        tensor = tensor.abs() if tensor.is_complex() else tensor
        flat = tensor.reshape(-1)
        reals, counts = zip(*map(_reduced, flat.split(_PIECE)), strict=True)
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
                _fill_in(stats, list(islice(reals, len(its_reals))), list(islice(counts, len(its_counts))))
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
    counts = [numbers[at * _COUNTS : (at + 1) * _COUNTS] for at in range(len(reals))]
    bad_row_count, *bad_rows = numbers[len(reals) * _COUNTS :]
    bad, zeros, negatives, nans = (sum(piece[column] for piece in counts) for column in range(4))

    def first(column: int) -> Index | None:
        found = (at * _PIECE + piece[4 + column] for at, piece in enumerate(counts) if piece[column])
        return _index(next(found, None), stats.shape)

    lows, highs, scales, sums, norms = zip(*reals, strict=True)
    largest, finite = max(scales), stats.size - bad
    squares = sum((scale / largest * norm) ** 2 for scale, norm in zip(scales, norms, strict=True))
    stats.norm = math.nan if nans else math.inf if bad else norm_from_scaled(largest, squares)
    mean = sum(total / finite * scale for scale, total in zip(scales, sums, strict=True)) if finite else None
    low, high = (min(lows), max(highs)) if finite else (None, None)
    stats._details = Details(
        examined=stats.size,
        nans=nans,
        infs=bad - nans,
        zeros=zeros,
        negatives=negatives,
        minimum=low,
        maximum=high,
        mean=mean,
        first_bad=first(0),
        first_zero=first(1),
        first_negative=first(2),
        histogram=(),
        bad_rows=tuple(bad_rows[:bad_row_count]),
        bad_row_count=bad_row_count,
    )


def _index(position: int | None, shape: Index) -> Index | None:
    return None if position is None else tuple(map(int, np.unravel_index(position, shape)))
