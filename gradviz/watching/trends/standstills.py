"""Weights that have stopped moving, though they still get a gradient."""

from __future__ import annotations

from collections import defaultdict, deque
from dataclasses import dataclass, field
from statistics import median

from gradviz.watching.samples import Sample

_STILL = 1e-8  # a relative change below the resolution of float32
_LEAST_SAMPLES, _LEAST_STEPS = 3, 100
_CONVERGED = 1e-3  # of the layer's largest gradient
_PACES = 64
_FADED = 0.25  # of the layer's usual change


@dataclass(slots=True)
class _Layer:
    """How one layer has moved so far."""

    largest_gradient: float = 0.0
    paces: deque[float] = field(default_factory=lambda: deque(maxlen=_PACES))  # its latest changes, while it moved
    is_moving: bool = False
    has_moved_steadily: bool = False  # in two samples in a row, which one that accumulates unseen does not
    still_samples: int = 0
    still_since: int = 0


class Standstills:
    """Follows the layers of one training loop. One that never moved is taken to be held on purpose."""

    def __init__(self) -> None:
        self._layers: dict[str, _Layer] = defaultdict(_Layer)
        self._first_step: int | None = None

    def note(self, sample: Sample) -> dict[str, int]:
        """Take the next sample. Give each layer that has stopped, with the first step at which it was seen still."""
        if self._first_step is None:
            self._first_step = sample.step
        one_starts = any(each > _STILL and not self._layers[name].is_moving for name, each in sample.changes.items())
        for name, change in sample.changes.items():
            layer = self._layers[name]
            _follow(layer, sample.step, change, sample.norms.get(name, 0.0))
            if one_starts and not layer.is_moving:  # it is another network's turn
                layer.has_moved_steadily = False
        layers = ((name, self._layers[name]) for name in sample.changes)
        return {name: layer.still_since for name, layer in layers if _has_stopped(layer, self._first_step, sample.step)}


def _follow(layer: _Layer, step: int, change: float, gradient: float) -> None:
    """Note a layer's sample. It counts as still only while it has a gradient that asks it to move."""
    was_moving, layer.is_moving = layer.is_moving, change > _STILL
    layer.largest_gradient = max(layer.largest_gradient, gradient)
    if layer.is_moving:
        layer.has_moved_steadily |= was_moving
        layer.paces.append(change)
    if layer.is_moving or gradient <= _CONVERGED * layer.largest_gradient:
        layer.still_samples = 0
    else:
        layer.still_since = layer.still_since if layer.still_samples else step
        layer.still_samples += 1


def _has_stopped(layer: _Layer, first_step: int, step: int) -> bool:
    """Say whether a layer has been still for too long.

    Every schedule may fade out at its end. That is a fault only once the run has stood for longer than it moved.
    """
    if not layer.has_moved_steadily or layer.still_samples < _LEAST_SAMPLES:
        return False
    has_faded = layer.paces[-1] < _FADED * median(layer.paces)
    return step - layer.still_since >= max(_LEAST_STEPS, layer.still_since - first_step if has_faded else 0)
