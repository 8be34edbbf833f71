"""Whether a watched step's update has made weights or optimizer state NaN or Inf."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

Flaws = list[tuple[Any, int]]  # the tensors that are not finite, each with the number of such elements

_LARGEST_FLOAT16 = 65504.0
_LARGEST_FLOAT32 = 3.4e38


class Soundness:
    """Compares tensors with what they were at first sight, since a mask of -Inf in a weight is no fault."""

    def __init__(self, flaws_of: Callable[[Sequence[Any]], Flaws]) -> None:
        self._flaws_of = flaws_of
        self._seen: dict[int, weakref.ref[Any]] = {}  # weights, by id
        self._masked: dict[int, tuple[Any, int]] = {}  # the flaws at first sight, by id
        self._spoiled: list[Any] = []

    def note(self, weights: Iterable[Any], state: Callable[[], Iterable[Any]] = list) -> None:
        """Look at the weights that are about to get their first update, and then also at their optimizer's state."""
        if new := [weight for weight in weights if id(weight) not in self._seen]:
            self._seen |= {id(weight): weakref.ref(weight) for weight in new}
            self._masked = {id(flaw[0]): flaw for flaw in self._flaws_of([*new, *state()])} | self._masked

    def forget(self) -> None:
        """Take a new first sight, since something other than the training has written to the weights."""
        self._seen, self._masked, self._spoiled = {}, {}, []

    def spoiled(self, tensors: Sequence[Any], copies: Mapping[int, Any] | None = None) -> list[Any]:
        """List the tensors that have more NaNs and Infs than at first sight, and than their copies, given by id."""
        spoiled = []
        for tensor, count in self._flaws_of(tensors):
            known = self._flaws_of([copies[id(tensor)]]) if copies and id(tensor) in copies else []
            if all(count > before for _, before in (*known, self._masked.get(id(tensor), (None, 0)))):
                spoiled.append(tensor)
        self._spoiled += spoiled
        return spoiled

    def is_still_spoiled(self) -> bool:
        """Say whether undoing a step has left a weight spoiled, or another tensor that was found so."""
        weights = [weight for find in self._seen.values() if (weight := find()) is not None]
        return bool(self.spoiled([*weights, *self._spoiled]))


def may_overflow(square: float, is_float16: bool) -> bool:
    """Say whether a gradient with this squared norm may make an optimizer's running mean of squares Inf."""
    return square > (_LARGEST_FLOAT16 if is_float16 else _LARGEST_FLOAT32) / 2
