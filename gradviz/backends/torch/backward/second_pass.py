"""A pass taken again on a rebuilt graph: for toggles, past a derivative that raised, and to see what a cut stops."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from contextlib import closing
from typing import Any

import torch
from torch import Tensor

from gradviz.backends.torch.backward.observer import Observer
from gradviz.backends.torch.backward.own_graph import raised_in
from gradviz.backends.torch.backward.reach import reach_of
from gradviz.backends.torch.backward.replay import CannotReplay, Replay
from gradviz.backends.torch.log_types import TorchGradients, TorchHolder, TorchPass, TorchStep, TorchValue
from gradviz.record.edits import Edits
from gradviz.record.keeping.keeper import Keeper
from gradviz.record.log import Gradients
from gradviz.record.second_look import past_failures


class SecondPass:
    def __init__(self, keeper: Keeper, hooks: Mapping[TorchHolder, list[Any]], edits: Edits) -> None:
        self._keeper = keeper
        self._hooks = hooks
        self._edits = edits

    def run(
        self,
        record: TorchPass,
        holders: Sequence[TorchHolder],
        failed: Collection[TorchStep | None] = (),
        cuts_as_sources: bool = False,
    ) -> TorchGradients:
        """Take the pass for these holders. The `failed` steps pass zeros."""
        return past_failures(lambda passed: self._try(record, holders, passed, cuts_as_sources), failed)

    def cuts_off_a_parameter(self, record: TorchPass) -> bool:
        reach = reach_of(record.roots, self._keeper.log, self._edits)
        weighted = (holder for holder in record.sources if holder.weight is not None)
        return not all(any(value.step in reach for value in holder.versions) for holder in weighted)

    def _try(
        self,
        record: TorchPass,
        holders: Sequence[TorchHolder],
        failed: Collection[TorchStep | None],
        cuts_as_sources: bool,
    ) -> TorchGradients:
        seen = Gradients()
        with closing(Observer()) as observer:
            replay = Replay(
                self._keeper, observer, self._edits, self._hooks, failed=failed, cuts_as_sources=cuts_as_sources
            )
            roots = replay.build(record.roots, _watched(record))
            seeds = map(_fitted, record.seeds or [None] * len(roots), record.roots)
            starts = [(root, seed) for root, seed in zip(roots, seeds, strict=True) if root.requires_grad]
            asked = [value for holder in holders for value in holder.versions] + replay.cut_results
            sources = {value: tensor for value in asked if (tensor := replay.source(value)) is not None}
            results: dict[TorchValue, Tensor] = {}
            with observer.watching(seen, is_partial=True):
                try:
                    if starts and sources:
                        outputs, given = zip(*starts, strict=True)
                        found = torch.autograd.grad(outputs, list(sources.values()), given, allow_unused=True)
                        results = {value: g for value, g in zip(sources, found, strict=True) if g is not None}
                except Exception as error:
                    seen.raised.append(raised_in(observer, error))
                    return seen
                for holder in holders:
                    parts = [results[value] for value in holder.versions if value in results]
                    seen.of_sources[holder] = observer.meter.of_source(sum(parts[1:], parts[0])) if parts else None
                for value in replay.cut_results:
                    if value in results and (stats := observer.meter.measure(results[value])) is not None:
                        seen.arrived[value] = stats
        return seen


def _fitted(seed: Tensor | None, root: TorchValue) -> Tensor | None:
    """Put a seed on its root's device, without the axis that `jacrev` adds.

    That axis has one entry for a scalar loss; a whole Jacobian is refused.
    """
    elements = root.live.stored()
    seed = None if seed is None else seed.to(root.live.device or elements.device)
    if seed is None or seed.ndim <= elements.ndim:
        return seed
    if seed.numel() != elements.numel():
        raise CannotReplay(root.step)
    return seed.reshape(elements.shape)


def _watched(record: TorchPass) -> list[TorchValue]:
    """List the sources to differentiate by even if they require no gradient, as torch.func and forward mode do."""
    return [
        value for holder in record.sources if holder.is_source and _got(record, holder) for value in holder.versions
    ]


def _got(record: TorchPass, holder: TorchHolder) -> bool:
    return record.forward_mode or record.is_functional or record.gradients.of_sources.get(holder) is not None
