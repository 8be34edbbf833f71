"""A loss that leaps and stays up."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass
from itertools import pairwise
from statistics import median

_BLOCK = 10  # steps. Only each block's median counts, so a spike or a noisy batch does not.
_LEAST_CALM, _MOST_CALM = 3, 10  # blocks that give the level before a leap
_OVERSHOOT = 2  # blocks after a leap that do not show its new level yet
_HALF = 3  # blocks in each of the two spans that are compared to see whether the loss still falls
_STILL_FALLS = 0.9
_LEAP = 3  # times the level before, for a loss that is also back at half of where it began
_LEAP_UNTRAINED = 10  # the same for one that never fell by half, as in fine-tuning, or in a game that wanders


@dataclass(frozen=True, slots=True)
class Leap:
    """The step at which the loss leapt, and its level before and since."""

    step: int
    before: float
    after: float


class Leaps:
    """Follows the loss of one training loop."""

    def __init__(self) -> None:
        self._has_been_negative = False  # such a loss has no natural zero, so a factor means nothing
        self._count = 0
        self._losses: deque[tuple[int, float]] = deque(maxlen=2 * _BLOCK)  # with their steps
        self._start = 0.0  # the first block
        self._calm: deque[float] = deque(maxlen=_MOST_CALM)
        self._up: list[float] = []  # the blocks since a leap: its first ones, and the latest
        self._onset = 0

    def note(self, step: int, loss: float) -> Leap | None:
        """Take the next step's loss, and give the leap if this step settles that there was one."""
        self._has_been_negative |= loss < 0
        self._losses.append((step, loss))
        self._count += 1
        if self._count % _BLOCK or self._has_been_negative:
            return None
        block = median(loss for _, loss in list(self._losses)[-_BLOCK:])
        if not self._calm:
            self._start = block
        if len(self._calm) < _LEAST_CALM or not 0 < (mark := self._mark()) < block:
            self._calm.append(block)
            self._up.clear()
            return None
        if not self._up:
            twice_up = (at for (at, one), (_, other) in pairwise(self._losses) if min(one, other) > mark)
            self._onset = next(twice_up, step)
        self._up.append(block)
        del self._up[_OVERSHOOT + _HALF : -2 * _HALF]
        return self._settled()

    def _mark(self) -> float:
        """Give the loss above which a block has leapt."""
        level, half_way = median(self._calm), self._start / 2
        return max(_LEAP * level, half_way) if level < half_way else _LEAP_UNTRAINED * level

    def _settled(self) -> Leap | None:
        """Judge a leap once the loss has stopped falling from it, and then begin anew at that level.

        A loss that has halved since is another task that is being learnt.
        """
        if len(self._up) < _OVERSHOOT + 2 * _HALF:
            return None
        now = median(self._up[-_HALF:])
        if now < _STILL_FALLS * median(self._up[-2 * _HALF : -_HALF]):
            return None
        has_halved = now < median(self._up[_OVERSHOOT : _OVERSHOOT + _HALF]) / 2
        leap = Leap(self._onset, median(self._calm), now)
        self._calm.clear()
        self._up.clear()
        return None if has_halved else leap
