"""The loss, and each layer's gradient and change, over a run and in bounded memory."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from operator import attrgetter

from gradviz.record.readings import Reading
from gradviz.trace.model import History, layer_of

MOST_SAMPLES = 512
_NEWEST = 128  # these are never thinned out, since they show what led to a bad step


@dataclass(frozen=True, slots=True)
class Sample:
    """One sampled step, by layer."""

    step: int
    loss: float | None
    norms: dict[str, float]  # of the gradient; 0 if there is none
    changes: dict[str, float]  # the largest relative one among the layer's parameters

    @classmethod
    def of(cls, step: int, reading: Reading) -> Sample:
        """Group a reading by layer. A parameter that was all zeros, as a new bias is, has no relative change."""
        norms = {name: norm or 0.0 for name, norm in reading.norms.items()}
        changes = {name: change for name, change in reading.changes.items() if math.isfinite(change)}
        return cls(step, reading.loss, _by_layer(norms, lambda parts: math.hypot(*parts)), _by_layer(changes, max))


class Samples:
    """The samples of one run, in the order of their steps."""

    def __init__(self) -> None:
        self.types: dict[str, str] = {}  # by layer: its class
        self._samples: list[Sample] = []

    def add(self, step: int, reading: Reading) -> None:
        """Keep a step's sample in place of any from that step on, since a trainer may count again from 0."""
        if not reading.norms:
            return
        del self._samples[bisect_left(self._samples, step, key=attrgetter("step")) :]
        if len(self._samples) == MOST_SAMPLES:
            self._thin_out()
        self._samples.append(Sample.of(step, reading))
        self.types.update((layer_of(name), kind) for name, kind in reading.layer_types.items())

    def last_before(self, step: int) -> Sample | None:
        """Find the latest sample of an earlier step."""
        at = bisect_left(self._samples, step, key=attrgetter("step"))
        return self._samples[at - 1] if at else None

    def history(self) -> History:
        """Give the samples as a report stores them."""
        norms = _rows([sample.norms for sample in self._samples])
        return History(
            steps=tuple(sample.step for sample in self._samples),
            norms=norms,
            losses=tuple(sample.loss for sample in self._samples),
            changes=_rows([sample.changes for sample in self._samples]),
            types={layer: kind for layer, kind in self.types.items() if layer in norms},
        )

    def by_layer(self) -> dict[str, tuple[list[int], list[float]]]:
        """Give each layer's sampled steps, and its gradient norms at them."""
        series: dict[str, tuple[list[int], list[float]]] = defaultdict(lambda: ([], []))
        for sample in self._samples:
            for layer, norm in sample.norms.items():
                series[layer][0].append(sample.step)
                series[layer][1].append(norm)
        return dict(series)

    def _thin_out(self) -> None:
        """Drop about half of the older samples, leaving the rest evenly spread."""
        older = self._samples[:-_NEWEST]
        span = (older[-1].step - older[0].step + 1) / (len(older) // 2)
        first_in_span = {(sample.step - older[0].step) // span: sample for sample in reversed(older)}
        self._samples[:-_NEWEST] = reversed(first_in_span.values())


def _by_layer(values: Mapping[str, float], combine: Callable[[list[float]], float]) -> dict[str, float]:
    """Combine the values of each layer's parameters."""
    layers: dict[str, list[float]] = defaultdict(list)
    for name, value in values.items():
        layers[layer_of(name)].append(value)
    return {layer: combine(parts) for layer, parts in layers.items()}


def _rows(columns: Sequence[Mapping[str, float]]) -> dict[str, tuple[float | None, ...]]:
    """Turn each sample's values by layer into each layer's values by sample."""
    layers = dict.fromkeys(layer for column in columns for layer in column)
    return {layer: tuple(column.get(layer) for column in columns) for layer in layers}
