"""Whose gradients lie in each `.grad`, which a pass adds to and only the code clears.

There are many ways to clear or replace one, and some are seen by no hook. So a few of its elements are compared from
one pass or update to the next.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from gradviz.record.log import Holder, PassRecord
from gradviz.trace.stats import Array

_PARALLEL = 0.9999  # the cosine between a gradient and the same one after clipping or unscaling


@dataclass(slots=True)
class _Contents:
    sample: Array
    passes: list[PassRecord]


class Ledger:
    def __init__(self, sample: Callable[[Sequence[Holder]], list[Array | None]]) -> None:
        """`sample` reads the `.grad` of each holder, and gives None where there is none."""
        self._sample = sample
        self._contents: dict[Holder, _Contents] = {}
        self._sampled: dict[Holder, list[PassRecord]] = defaultdict(list)  # since its last update

    @contextmanager
    def adding(self, record: PassRecord, holders: Sequence[Holder]) -> Iterator[None]:
        """Enter a pass that fills the `.grad` of these holders inside the block."""
        before = self._sample(holders)
        yield
        for holder, old, new in zip(holders, before, self._sample(holders), strict=True):
            known = self._contents.pop(holder, None)
            is_empty = old is None or not old.any()
            if known is not None and known.passes and known.sample.any() and is_empty:
                known.passes[-1].was_cleared = True
            passes = (
                known.passes if known and old is not None and not is_empty and np.array_equal(known.sample, old) else []
            )
            if new is not None and record.gradients.of_sources.get(holder) is not None:
                with np.errstate(all="ignore"):
                    record.samples[holder] = new if old is None else new - old
                passes.append(record)
                self._note_sampled(holder, record)
            if new is not None:
                self._contents[holder] = _Contents(new, passes)

    def _note_sampled(self, holder: Holder, record: PassRecord) -> None:
        """Keep a gradient's sample only for the passes next to an update, since no move is held against others."""
        sampled = self._sampled[holder]
        if len(sampled) > 1:
            del sampled.pop().samples[holder]
        sampled.append(record)

    def applied(self, holders: Sequence[Holder]) -> dict[Holder, tuple[PassRecord, ...]]:
        """List the passes whose gradients each `.grad` holds at an update."""
        known = [holder for holder in holders if holder in self._contents]
        applied = {}
        for holder in holders:
            self._sampled.pop(holder, None)
        for holder, sample in zip(known, self._sample(known), strict=True):
            contents = self._contents.pop(holder)
            if sample is not None and _are_parallel(contents.sample, sample):
                self._contents[holder] = _Contents(sample, contents.passes)
                applied[holder] = tuple(contents.passes)
        return applied


def _are_parallel(one: Array, other: Array) -> bool:
    with np.errstate(all="ignore"):
        return one.shape == other.shape and bool(one @ other > _PARALLEL * np.sqrt((one @ one) * (other @ other)))
