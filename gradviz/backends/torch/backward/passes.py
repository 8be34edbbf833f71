"""A run's backward passes for the trace: as they were observed on the code's own graph, or on a rebuilt one."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from gradviz.backends.torch.backward.second_pass import SecondPass
from gradviz.backends.torch.forward.hooks import Hooks
from gradviz.backends.torch.log_types import TorchGradients, TorchHolder, TorchPass
from gradviz.backends.torch.reader import Reader
from gradviz.record import second_look
from gradviz.record.backend import Differentiator
from gradviz.record.edits import Edits
from gradviz.record.log import Gradients, ancestry
from gradviz.record.passes import prefer_tangent, worst_tangent
from gradviz.trace.model import BackwardPass, Failure, Trace


class TorchDifferentiator(Differentiator):
    def __init__(self, hooks: Hooks, edits: Edits, as_run: bool, explained: Callable[[Failure], Failure]) -> None:
        self._hooks = hooks
        self._log = hooks.capture.log
        self._edits = edits
        self._as_run = as_run
        self._explained = explained
        self._second = SecondPass(hooks.capture.keeper, hooks.capture.values.hooks, edits)

    def gradients(self, record: TorchPass, others: Sequence[TorchHolder]) -> TorchGradients:
        if record.forward_mode:
            return self._in_reverse(record, others)
        if self._as_run and (record.by_user or not self._edits.toggles):
            return self._observed(record, others)
        if record in self._hooks.update_hooks.accumulating:  # `backward` gives a gradient to every leaf
            others = [holder for holder in self._log.holders if holder.weight is not None]
        return self._toggled(record, others)

    def look_closer(
        self, record: TorchPass, seen: TorchGradients, others: Sequence[TorchHolder], at_cuts: bool
    ) -> None:
        if at_cuts:
            second_look.look_at_cuts(seen, partial(self._second.run, record, [], cuts_as_sources=True))

    def settle(self, record: TorchPass, seen: TorchGradients) -> None:
        if self._log.passes:  # their results stand in the trace as leaves, also where a later pass went through them
            seen.left = {edge: stats for edge, stats in seen.left.items() if edge[0].inputs}
        seen.credit_sources(record.roots)

    def unwatched(self, record: TorchPass, seen: TorchGradients) -> list[TorchHolder]:
        return [] if record.forward_mode or record.is_functional else second_look.unwatched(record, seen)

    def complete_pass(self, trace: Trace, backward: BackwardPass, record: TorchPass, seen: TorchGradients) -> None:
        undecided = {value.holder for value in ancestry(value for step in seen.undecided for value in step.inputs)}
        unseen = (holder for holder in record.sources if holder in undecided and holder not in seen.of_sources)
        backward.unknown |= {holder.weight.name for holder in unseen if holder.weight}
        backward.failures = list(map(self._explained, backward.failures))

    def _observed(self, record: TorchPass, others: Sequence[TorchHolder]) -> TorchGradients:
        """Give what the pass showed, and what only a second one can: past an exception, or inside a checkpoint."""
        pass_hooks = self._hooks.pass_hooks
        seen = replace(
            record.gradients, of_sources=dict(record.gradients.of_sources), raised=list(record.gradients.raised)
        )
        is_finished = record in pass_hooks.finished
        for holder in (*record.sources, *others):  # `backward` hands nothing to a tensor that is no leaf
            if holder.versions and holder.versions[-1] in seen.arrived:
                seen.of_sources.setdefault(holder, seen.arrived[holder.versions[-1]])
        if is_finished:
            seen.of_sources = dict.fromkeys(record.sources) | seen.of_sources
        is_full = (
            is_finished
            and record in self._hooks.update_hooks.accumulating
            and not any(h.is_source for h in record.sources)
        )
        is_full |= self._hooks.capture.keeper.is_repeat(record)
        missing = [] if is_full else [holder for holder in others if holder.versions and holder not in seen.of_sources]
        if not is_finished or missing or record.gradients in pass_hooks.checkpoints.incomplete:
            repeat = partial(self._second.run, record, [*record.sources, *missing])
            second_look.complete(self._hooks.capture.run, record, seen, is_finished, repeat)
        return seen

    def _toggled(self, record: TorchPass, others: Sequence[TorchHolder]) -> TorchGradients:
        """Take the pass on a rebuilt graph. If the cuts will need a look, one pass serves for both."""
        holders = list(dict.fromkeys([*record.sources, *others]))
        shows_cuts = self._second.cuts_off_a_parameter(record)
        seen = self._second.run(record, holders, cuts_as_sources=shows_cuts)
        if shows_cuts and seen.raised:
            shows_cuts = False
            seen = self._second.run(record, holders)
        seen.shows_cuts = shows_cuts
        second_look.keep_lasting_failures(record, seen)
        return seen

    def _in_reverse(self, record: TorchPass, others: Sequence[TorchHolder]) -> TorchGradients:
        """Take a forward-mode pass in reverse mode, since forward mode shows only its results."""
        tangent = worst_tangent(record, Reader().stats)
        try:
            seen = self._second.run(record, [*record.sources, *others])
        except Exception:
            if not self._as_run:
                raise
            seen = Gradients(undecided=[root.step for root in record.roots])
        seen.undecided += [raised.step for raised in seen.raised if raised.step is not None]
        seen.raised = []
        if self._as_run and seen.undecided:
            seen.of_sources |= dict.fromkeys(record.sources, tangent)
        elif self._as_run:
            prefer_tangent(tangent, record, seen)
        return seen
