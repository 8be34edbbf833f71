"""How far one watched step moves each weight, estimated from a sample of its elements."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from gradviz.trace.stats import Array, norm_of


class Changes:
    """Samples of weights from before their update. `sample` reads tensors by `movement.stride_for`."""

    def __init__(self, sample: Callable[[Sequence[Any]], list[Array | None]]) -> None:
        self._sample = sample
        self._before: dict[int, tuple[Any, Array, bool]] = {}  # the weight, its sample, and whether that is pushed

    def note(self, pairs: Sequence[tuple[Any, Any]]) -> None:
        """Sample these weights, each given with its gradient, unless that has been done."""
        new = [pair for pair in pairs if id(pair[0]) not in self._before]
        samples = self._sample([tensor for pair in new for tensor in pair])
        for (weight, _), elements, gradient in zip(new, samples[::2], samples[1::2], strict=True):
            if elements is not None:
                self._before[id(weight)] = weight, elements, gradient is not None and bool(gradient.any())

    def measure(self) -> dict[int, float]:
        """Give |after - before| / |before| by each weight's id.

        A sample that has neither moved nor had a gradient says nothing: it may have missed an embedding's few rows.
        """
        changes = {}
        samples = self._sample([weight for weight, _, _ in self._before.values()])
        for (key, (_, before, is_pushed)), after in zip(self._before.items(), samples, strict=True):
            if after is not None and after.shape == before.shape:
                is_finite = abs(before) < math.inf
                distance, size = norm_of(after[is_finite] - before[is_finite]), norm_of(before[is_finite])
                if distance or is_pushed:
                    changes[key] = distance / size if size else distance and math.inf
        return changes
