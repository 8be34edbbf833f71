"""How far the parameters really moved, read from the values that the log holds anyway.

The change over the run is exact. Each training step's move is estimated from a sample, which costs the same however
large the model is. A weight and its gradient are sampled at the same elements, so their product is a slope.
"""

from __future__ import annotations

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gradviz.record.log import Holder, Log, PassRecord, Value
from gradviz.trace.model import Move, Trace
from gradviz.trace.source import NO_STACK
from gradviz.trace.stats import Array, norm_of

_SAMPLED = 1024  # elements of each tensor, at least
_CHUNK = 2**16  # elements whose difference fits in the cache


def stride_for(size: int) -> int:
    """Choose the distance between sampled elements. It shares no factor with the size, so it meets every column."""
    stride = max(size // _SAMPLED, 1)
    while math.gcd(stride, max(size, 1)) != 1:
        stride += 1
    return stride


def sample_arrays(arrays: Sequence[Array | None]) -> list[Array | None]:
    return [
        None if array is None or array.dtype.kind == "c" else array.flat[:: stride_for(array.size)].astype(np.float64)
        for array in arrays
    ]


def distance_between(before: Array, after: Array) -> float:
    """Compute the norm of the difference without holding a whole copy."""
    old, new = before.reshape(-1), after.reshape(-1)
    wide = old.dtype if old.dtype.char in "fdFD" else np.float32
    with np.errstate(all="ignore"):
        parts = (
            np.subtract(new[at : at + _CHUNK], old[at : at + _CHUNK], dtype=wide) for at in range(0, old.size, _CHUNK)
        )
        return math.hypot(*map(norm_of, parts))


def _distances(pairs: Sequence[tuple[Array, Array]]) -> list[float | None]:
    return [distance_between(before, after) for before, after in pairs]


@dataclass(frozen=True, slots=True)
class Gauge:
    """How a backend reads weights. The first two give arrays, or tensors that the last two can read, or None."""

    recorded: Callable[[Value], Any]
    current: Callable[[Holder], Any]  # as the run left it
    sample: Callable[[Sequence[Any]], list[Array | None]] = sample_arrays  # by `stride_for`; None gives None
    distances: Callable[[Sequence[tuple[Any, Any]]], list[float | None]] = _distances


class _Parameter:
    """The values of one parameter over the run. In JAX, and after `w = w - ...`, they have several holders."""

    def __init__(self, holders: list[Holder]) -> None:
        self.holders = holders
        versions = (value for holder in holders for value in holder.versions)
        self._versions = sorted(versions, key=lambda value: value.step.position)

    def read_by(self, record: PassRecord) -> Value:
        """Find the value that it had at the pass, or its first one if it was read only later."""
        return self._versions[max(bisect_left(self._versions, record.end, key=lambda v: v.step.position) - 1, 0)]


class _Samples:
    """Samples of the log's values. Each is taken once, however many passes read the value."""

    def __init__(self, gauge: Gauge, of_gone: Mapping[Value, Array | None]) -> None:
        self._gauge = gauge
        self._of_gone = of_gone
        self._last: dict[Value, Array | None] = {}

    def of(self, values: Sequence[Value]) -> list[Array | None]:
        known = {
            v: self._of_gone.get(v) if v.is_gone else self._last[v] for v in values if v.is_gone or v in self._last
        }
        new = [value for value in values if value not in known]
        self._last = known | dict(zip(new, self._gauge.sample(list(map(self._gauge.recorded, new))), strict=True))
        return [self._last[value] for value in values]


def add_movement(
    trace: Trace, log: Log, records: Sequence[PassRecord], gauge: Gauge, of_gone: Mapping[Value, Array | None]
) -> None:
    """Give the trace each parameter's change, and each pass the moves that follow it.

    `of_gone` has the samples of the values that were let go.
    """
    holders: dict[str, list[Holder]] = defaultdict(list)
    for holder in log.holders:
        if holder.weight is not None and holder.versions:
            holders[holder.weight.name].append(holder)
    parameters = {name: _Parameter(its_holders) for name, its_holders in holders.items()}
    last = {name: gauge.current(parameter.holders[-1]) for name, parameter in parameters.items()}
    _add_changes(trace, _first_values(trace, records, parameters), last, gauge)
    _add_moves(trace, records, parameters, last, gauge, of_gone)


def _first_values(trace: Trace, records: Sequence[PassRecord], parameters: dict[str, _Parameter]) -> dict[str, Value]:
    """Find each parameter's value when its training began, so that an initialisation is no part of its change."""
    updated = {name: max(update.passes - 1, 0) for update in reversed(trace.updates) for name in update.parameters}
    asked = {name: number for number, each in reversed(list(enumerate(trace.passes))) for name in each.requested}
    first = {}
    for name, parameter in parameters.items():
        record = records[min(asked.get(name, 0), updated.get(name, len(records)))]
        value = parameter.read_by(record)
        is_lost = name in updated and value.step.stack is NO_STACK and value.step.position >= record.end
        if not (is_lost or value.is_gone):  # a lost one was read by no op before the end
            first[name] = value
    return first


def _add_changes(trace: Trace, first: dict[str, Value], last: dict[str, Any], gauge: Gauge) -> None:
    pairs = {}
    for name, value in first.items():
        before, after = gauge.recorded(value), last[name]
        if before is not None and after is not None and before.shape == after.shape:
            pairs[name] = before, after
    for name, distance in zip(pairs, gauge.distances(list(pairs.values())), strict=True):
        stats = trace.tensors[first[name].index].value if first[name].index >= 0 else None
        if distance is not None and stats is not None:
            trace.changes[name] = distance / stats.norm if stats.norm else distance and distance * math.inf


def _add_moves(
    trace: Trace,
    records: Sequence[PassRecord],
    parameters: dict[str, _Parameter],
    last: dict[str, Any],
    gauge: Gauge,
    of_gone: Mapping[Value, Array | None],
) -> None:
    """Go through the passes backwards, so that each finds the weights and the gradient at the end of its move."""
    of_weights, of_results = _Samples(gauge, of_gone), _Samples(gauge, of_gone)
    updates_at = sorted(update.passes for update in trace.updates)
    landings: dict[str, tuple[int | None, Array | None, Array | None]] = {
        name: (None, sample, None) for name, sample in zip(last, gauge.sample(list(last.values())), strict=True)
    }
    for number, record in reversed(list(enumerate(records))):
        backward = trace.passes[number]
        names = [name for name in backward.requested if name in parameters]
        weights = of_weights.of([parameters[name].read_by(record) for name in names])
        gradients = _gradient_samples(record, backward.loss_scale or 1.0, of_results)
        following = bisect_left(updates_at, number + 1)
        for name, before in zip(names, weights, strict=True):
            landing, after, later_gradient = landings[name]
            has_update = following < len(updates_at) and (landing is None or updates_at[following] <= landing)
            if has_update and before is not None and after is not None and before.shape == after.shape and before.size:
                scale = math.prod(trace.weights[name].shape) / before.size
                backward.moves[name] = _move(before, after, gradients.get(name), later_gradient, scale, landing)
            landings[name] = number, before, gradients.get(name)


def _gradient_samples(record: PassRecord, loss_scale: float, of_results: _Samples) -> dict[str, Array]:
    samples: dict[Holder, Array | None] = {}
    if not record.forward_mode and len(record.results) == len(record.sources):
        results = {h: value for h, value in zip(record.sources, record.results, strict=True) if value is not None}
        samples |= zip(results, of_results.of(list(results.values())), strict=True)
    samples |= record.samples
    return {h.weight.name: sample / loss_scale for h, sample in samples.items() if h.weight and sample is not None}


def _move(
    before: Array, after: Array, gradient: Array | None, later: Array | None, scale: float, landing: int | None
) -> Move:
    """Estimate a move from samples that hold one element in `scale`."""
    gradient, later = (each if each is not None and each.shape == before.shape else None for each in (gradient, later))
    with np.errstate(all="ignore"):
        step = after - before
        pushed = step if gradient is None else step[gradient != 0]
        return Move(
            norm=norm_of(before) * math.sqrt(scale),
            distance=norm_of(step) * math.sqrt(scale),
            share=float(np.count_nonzero(pushed) / pushed.size) if gradient is not None and pushed.size else None,
            gradient=None if gradient is None else norm_of(gradient) * math.sqrt(scale),
            slope=None if gradient is None else float(gradient @ step) * scale,
            inward=float(-(before @ step) / lengths) if (lengths := norm_of(before) * norm_of(step)) else None,
            landing=landing,
            slope_after=None if later is None else float(later @ step) * scale,
        )
