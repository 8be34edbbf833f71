"""Losses and gradient norms: computed where the tensors are, and fetched together when a decision needs them."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from gradviz.backends.torch.internals import layers_of, sparse_values
from gradviz.backends.torch.measure import on_host
from gradviz.backends.torch.shard_internals import local_part
from gradviz.backends.torch.watching import internals
from gradviz.record.eager.soundness import Flaws
from gradviz.trace.stats import norm_of

Pairs = Sequence[tuple[Any, Any]]  # a weight and its gradient
_FLOATS = frozenset({torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64, torch.complex128})


@dataclass(frozen=True, slots=True)
class _Measured:
    weights: list[Tensor]
    elements: list[Tensor]
    norms: list[Tensor]
    scale: Any
    is_recheck: bool


class NormReader:
    """Finds out whether one training step's losses and gradients are finite, and keeps each weight's gradient norm."""

    def __init__(self, is_sampled: bool) -> None:
        self.loss: float | None = None  # the last one
        self.bad_loss = False
        self.bad_gradient = False
        self.bad_recheck = False  # a gradient was not finite when an update was about to use it
        self.norms: dict[int, tuple[Any, float]] = {}  # with the weight, by its id
        self._is_sampled = is_sampled
        self._used: set[int] = set()  # the ids of weights whose update has run; later passes do not count
        self._losses: list[Any] = []
        self._pending: list[_Measured] = []

    def note_loss(self, loss: Any) -> None:
        with internals.unobserved():
            loss = local_part(layers_of(loss)[-1])  # under `vmap` it has several elements
            loss = loss.abs() if loss.is_complex() else loss
            self._losses.append(loss.sum(dtype=torch.promote_types(loss.dtype, torch.float32)))

    def note_gradients(self, pairs: Pairs, scale: Any = None, is_recheck: bool = False) -> None:
        """Start computing the gradients' norms. `is_recheck` marks the second look, just before an update uses them."""
        with internals.unobserved():
            pairs = [(weight, gradient) for weight, gradient in pairs if gradient is not None]
            elements = [_elements(gradient) for _, gradient in pairs]
            weights = [weight for weight, _ in pairs]
            self._pending.append(_Measured(weights, elements, internals.norms_of(elements), scale, is_recheck))
        if _are_on_host(elements):  # there is no device to wait for
            self.read()

    def note_unread(self, pairs: Pairs) -> None:
        """Measure only those of an update's gradients that no pass of this step has given."""
        read = {*self.norms, *(id(weight) for measured in self._pending for weight in measured.weights)}
        self.note_gradients([pair for pair in pairs if id(pair[0]) not in read], is_recheck=True)
        self._used |= read

    def read(self) -> None:
        """Fetch all pending results. Only this waits for the device."""
        losses, self._losses = self._losses, []
        pending, self._pending = self._pending, []
        with internals.unobserved():
            numbers = iter(_fetched([*losses, *(norm for measured in pending for norm in measured.norms)]))
            for self.loss in islice(numbers, len(losses)):
                self.bad_loss |= not math.isfinite(self.loss)
            for measured in pending:
                norms = list(islice(numbers, len(measured.norms)))
                if self._is_sampled or math.inf in norms:
                    norms = list(map(self._exact, norms, measured.elements))
                self._take(measured, norms)

    def _exact(self, norm: float, elements: Any) -> float:
        """Compute an Inf or zero norm again in float64, since squares over- and underflow before the elements do."""
        return norm_of(on_host(elements)) if math.isinf(norm) or (norm == 0 and self._is_sampled) else norm

    def _take(self, measured: _Measured, norms: list[float]) -> None:
        """Store fetched norms, divided by the loss scale.

        A weight keeps the norm that its pass gave, before any clipping, unless a later one is the first that is not
        finite.
        """
        was_bad = self.bad_gradient
        is_bad = not all(map(math.isfinite, norms))
        self.bad_gradient |= is_bad
        self.bad_recheck |= is_bad and measured.is_recheck
        is_shown = measured.scale is not None and (self._is_sampled or is_bad or self.bad_loss)
        scale = (float(measured.scale) if is_shown else 1.0) or 1.0
        for weight, norm in zip(measured.weights, norms, strict=True):
            key = id(weight)
            is_settled = key in self.norms and (was_bad or measured.is_recheck or key in self._used)
            if not is_settled or not (was_bad or math.isfinite(norm)):
                self.norms[key] = weight, norm / scale
        if measured.is_recheck:
            self._used.update(map(id, measured.weights))


def flaws_of(tensors: Sequence[Tensor]) -> Flaws:
    """List the tensors that are not finite, each with the number of such elements. It waits once for the device."""
    with internals.unobserved():
        floats = [each for each in tensors if each.dtype in _FLOATS and each.layout is torch.strided]
        norms = _fetched(internals.norms_of(list(map(local_part, floats))))
        suspects = [each for each, norm in zip(floats, norms, strict=True) if not math.isfinite(norm)]
        counts = (int(local_part(each).isfinite().logical_not_().count_nonzero()) for each in suspects)
        return [(each, count) for each, count in zip(suspects, counts, strict=True) if count]


def _are_on_host(tensors: list[Tensor]) -> bool:
    return all(tensor.is_cpu for tensor in tensors)


def _elements(gradient: Tensor) -> Tensor:
    gradient = local_part(layers_of(gradient)[-1])
    return gradient if gradient.layout is torch.strided else sparse_values(gradient)


def _fetched(scalars: list[Tensor]) -> list[float]:
    """Convert scalar tensors to numbers, with one transfer for each device."""
    if _are_on_host(scalars):
        return list(map(Tensor.item, scalars))
    by_device: dict[Any, list[Any]] = defaultdict(list)
    for scalar in scalars:
        by_device[scalar.device].append(scalar)
    numbers = {device: iter(torch.stack(group).tolist()) for device, group in by_device.items()}
    return [next(numbers[scalar.device]) for scalar in scalars]
