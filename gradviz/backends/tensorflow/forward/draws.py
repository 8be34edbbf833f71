"""What random ops and input pipelines gave, so that a rerun gets the same."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from gradviz.backends.tensorflow import devices
from gradviz.backends.tensorflow.log_types import TfStep, TfTensor

Repeat = Callable[[], list[TfTensor]]  # draws the same numbers again


class Draws:
    """Steps are matched by their op, their shapes and their order, since a patch changes ids."""

    def __init__(self, earlier: Draws | None = None) -> None:
        self.in_order: list[list[Any]] = []  # for code that runs again unrecorded
        self._given: dict[object, Repeat | list[TfTensor]] = dict(earlier._given) if earlier else {}
        self._keys: dict[TfStep, object] = {}
        self._counts: Counter[object] = Counter()  # of this run's steps so far, by op and shapes

    def as_before(self, step: TfStep, outputs: Sequence[TfTensor], repeat: Repeat | None = None) -> list[TfTensor]:
        """Give what the step gave in the first run. If there was none, keep `repeat`, or else the outputs."""
        form = (step.op, *((str(each.shape), each.dtype) for each in outputs))
        self._counts[form] += 1
        key = self._keys[step] = form, self._counts[form]
        given = self._given.get(key)
        if given is None:
            self._given[key] = repeat or list(outputs)
            return list(outputs)
        return given() if callable(given) else list(map(devices.beside, outputs, given))

    def repeat_of(self, step: TfStep) -> Repeat | None:
        given = self._given.get(self._keys.get(step))
        return given if callable(given) else None

    def forget(self, step: TfStep) -> None:
        """Drop the tensors that the step gave. A rerun then takes what it gets by itself."""
        if self.repeat_of(step) is None:
            self._given.pop(self._keys.pop(step, None), None)

    def replace_tensors(self, replacement: Callable[[TfTensor], TfTensor]) -> None:
        for key, given in self._given.items():
            self._given[key] = given if callable(given) else list(map(replacement, given))

    def clear(self) -> None:
        self._given.clear()
        self._keys.clear()
