"""The passes that gradviz runs itself, and its second look at the places where a pass's gradient never came."""

from __future__ import annotations

from collections.abc import Container, Sequence
from typing import Any

from gradviz.backends.tensorflow.backward.observer import Observer
from gradviz.backends.tensorflow.backward.replay import Replayer, source_of
from gradviz.backends.tensorflow.log_types import (
    TfGradients,
    TfHolder,
    TfPass,
    TfTensor,
    TfValue,
)
from gradviz.backends.tensorflow.measure import carries_gradient, value_stats
from gradviz.record.log import ancestry
from gradviz.record.passes import prefer_tangent, worst_tangent
from gradviz.trace.stats import Stats


class SecondPass:
    def __init__(self, replayer: Replayer, observer: Observer) -> None:
        self._replayer = replayer
        self._observer = observer
        self._asked: set[tuple[TfPass, TfValue]] = set()  # so that a closer look does not ask again

    def run(self, record: TfPass, reached_before: Container[TfValue] | None = None) -> TfGradients:
        """Take the pass on a fresh tape. `reached_before` is where its gradient came without the toggles."""
        if not record.roots:
            return record.gradients
        sources = [source_of(holder) for holder in record.sources]
        # The user's tape watched what it watched. gradviz's follows every plain tensor that it was asked about.
        watch = [] if record.by_user else [holder.live for holder in record.sources if not holder.is_variable]
        # Asking for the gradient at the cuts as well saves a closer look, unless that makes a rule raise.
        at_cuts = self._at_cuts(record, reached_before)
        seen = self._observe(record, sources, watch, at_cuts)
        if seen.raised and at_cuts:
            seen = self._observe(record, sources, watch, [])
        else:
            self._asked.update((record, value) for value in at_cuts)
        if record.zeros_for_none:
            for holder, stats in seen.of_sources.items():
                seen.of_sources[holder] = stats or Stats(tuple(holder.live.shape), 0.0)
        if record.forward_mode:
            prefer_tangent(worst_tangent(record, value_stats), record, seen)
        return seen

    def _at_cuts(self, record: TfPass, reached_before: Container[TfValue] | None) -> list[TfValue]:
        """List the values to add as sources: the results of toggled stops.

        If a stop cuts a parameter off, the values that no gradient reached before are added too.
        """
        values = self._replayer.stopped_values(record)
        if reached_before is not None:
            in_reach = self._replayer.within_stops(record)
            used = {value.holder for value in in_reach}
            if any(holder.weight is not None and holder not in used for holder in record.sources):
                values += [value for value in in_reach if value not in reached_before]
        return [value for value in dict.fromkeys(values) if _could_flow(value)]

    def _observe(self, record: TfPass, sources: list[Any], watch: list[Any], extra: list[TfValue]) -> TfGradients:
        tensors = self._replayer.tensors_of(extra)
        seen, results = self._observer.observe(
            record.sources, lambda: self._replayer.gradients(record, [*sources, *tensors], [*watch, *tensors])
        )
        self._note_arrivals(seen, extra, results[len(sources) :])
        return seen

    def _note_arrivals(self, seen: TfGradients, values: Sequence[TfValue], gradients: Sequence[TfTensor]) -> None:
        for value, gradient in zip(values, gradients, strict=False):
            if gradient is not None and (stats := self._observer.stats(gradient)) is not None:
                seen.arrived[value] = stats

    def look_closer(self, record: TfPass, seen: TfGradients, others: Sequence[TfHolder], at_cuts: bool) -> None:
        """Take the pass again with more sources, since a tape runs only the derivatives that lead to a source."""
        wanted = set(others)
        feeding = dict.fromkeys(value.holder for value in ancestry(record.roots)) if others else {}
        holders = [holder for holder in feeding if holder in wanted and holder]
        unreached = []
        if at_cuts:
            unseen = (value for value in self._replayer.within_stops(record) if value not in seen.arrived)
            unreached = [value for value in unseen if _could_flow(value) and (record, value) not in self._asked]
        sources = [*map(source_of, holders), *self._replayer.tensors_of(unreached)]
        if not sources:
            return
        second, results = self._observer.observe(
            holders, lambda: self._replayer.gradients(record, sources, sources), is_probe=True
        )
        self._note_arrivals(second, unreached, results[len(holders) :])
        seen.fill_in(second)


def _could_flow(value: TfValue) -> bool:
    is_variable = value.holder is not None and value.holder.is_variable
    is_linked = value.derived or value.step.link is not None
    return (
        is_linked and value.step.rule is None and not is_variable and not value.on_host and carries_gradient(value.live)
    )
