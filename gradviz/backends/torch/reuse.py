"""A toggled stop changes only the gradients behind it. Those nearer to the loss are taken from the pass as it ran."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np
import torch

from gradviz.backends.edits import Edits
from gradviz.backends.log import Gradients, Holder, PassRecord, Step, Value
from gradviz.trace.roles import Role
from gradviz.trace.stats import Array, Stats


@dataclass(frozen=True, slots=True)
class Split:
    """A pass, divided into the part that some toggles leave as it was, and the rest."""

    rest: PassRecord  # starts where the gradient leaves the unchanged part
    has_cuts: bool  # the unchanged part meets one of the code's own
    _first: Gradients
    _later: Sequence[Step]  # all steps from the first stop on
    _stopped: set[Step]
    _behind: set[Step]  # all whose gradients may change, apart from the stopped ones

    @classmethod
    def of(
        cls,
        record: PassRecord,
        first: Gradients,
        steps: Sequence[Step],
        edits: Edits,
        elements: Mapping[Stats, Array],
    ) -> Split | None:
        """For added stops or for releases. None unless the `elements` of every gradient that crosses over were kept."""
        stopped = edits.stopped(steps)
        reopened = _reopened(steps, edits, first) if edits.toggles.release else set()
        behind = _behind(stopped | reopened) | reopened
        if any(root.step in behind or root.step in stopped for root in record.roots):
            return None
        crossing: dict[Value, list[Array]] = {}
        left, has_cuts = first.left, False
        for step in dict.fromkeys([step for step, _ in left if step not in behind and step not in stopped]):
            for slot, value in enumerate(step.inputs):
                if not value.live.requires_grad:
                    has_cuts |= value.derived
                elif value.step in behind:
                    stats = left.get((step, slot))
                    if stats is None or stats not in elements or not _is_plain(step):
                        return None
                    crossing.setdefault(value, []).append(elements[stats])
        with np.errstate(all="ignore"):  # in autograd's order, and overflowing where it would
            seeds = [torch.from_numpy(np.array(reduce(np.add, parts))) for parts in crossing.values()]
        later = steps[min((step.position for step in stopped), default=len(steps)) :]
        split = cls(replace(record, roots=list(crossing), seeds=seeds), has_cuts, first, later, stopped, behind)
        split.rest.sources = split.changed(record.sources)
        return split

    def changed(self, holders: Iterable[Holder]) -> list[Holder]:
        """Those whose gradient the rest decides, or that never got one."""
        return [
            holder
            for holder in holders
            if self._first.of_sources.get(holder) is None
            or any(value.step in self._behind or value.step in self._stopped for value in holder.versions)
        ]

    def joined(self, rest: Gradients, is_lit: bool) -> Gradients:
        """The whole pass. A lit one also shows the gradients that end at the stops."""
        first, stopped, behind = self._first, self._stopped, self._behind
        unasked = self._unasked(is_lit)
        arrived = {v: stats for v, stats in first.arrived.items() if v.step not in behind and v not in unasked}
        left = {
            edge: stats
            for edge, stats in first.left.items()
            if (step := edge[0]) not in behind and step not in stopped and step.inputs[edge[1]] not in unasked
        }
        return Gradients(first.of_sources | rest.of_sources, arrived | rest.arrived, left | rest.left)

    def _unasked(self, is_lit: bool) -> set[Value]:
        """The values that no longer lead to a source, so that autograd would compute no gradient for them."""
        unasked = {value for step in self._stopped for value in step.outputs if value.holder or not is_lit}
        for step in self._later if unasked else ():
            if unasked.isdisjoint(step.inputs) or step in self._stopped:
                continue
            if not any(value.live.requires_grad and value not in unasked for value in step.inputs):
                unasked.update(value for value in step.outputs if value.holder is None)
        return unasked


def _reopened(steps: Sequence[Step], edits: Edits, first: Gradients) -> set[Step]:
    """The released steps, and those after them that must now hand a gradient to an input that got none."""
    found: set[Step] = set()
    waiting: set[Value] = set()
    released = edits.toggles.release
    for step in steps:
        if step.id in released or (waiting and not waiting.isdisjoint(step.inputs)):
            found.add(step)
            waiting.update(value for value in step.outputs if value not in first.arrived)
    return found


def _behind(steps: Iterable[Step]) -> set[Step]:
    found: set[Step] = set()
    todo = [value for step in steps for value in step.inputs]
    for value in todo:  # which grows meanwhile
        if (step := value.step) not in found:
            found.add(step)
            todo += step.inputs
    return found


def _is_plain(step: Step) -> bool:
    """Whether what leaves by each of its edges is exactly that input's share."""
    call = step.call
    return call is not None and not call.written and call.autocast is None and step.role is not Role.CUSTOM
