"""A run's backward passes in dynamic mode: as they were observed on the code's own graph, or on a rebuilt one."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from functools import partial

from gradviz.backends.paddle.backward.reach import can_show_cuts_in_one_pass
from gradviz.backends.paddle.backward.replay import second_pass
from gradviz.backends.paddle.forward.calls import InnerPass
from gradviz.backends.paddle.forward.hooks import Hooks
from gradviz.backends.paddle.log_types import LiveGradients, LiveHolder, LivePass, LiveStep
from gradviz.record import second_look
from gradviz.record.backend import Differentiator
from gradviz.record.edits import Edits
from gradviz.record.log import Gradients
from gradviz.trace.model import BackwardPass, Failure, Trace


class DynamicDifferentiator(Differentiator):
    def __init__(self, hooks: Hooks, edits: Edits, as_run: bool, explained: Callable[[Failure], Failure]) -> None:
        self._hooks = hooks
        self._log = hooks.capture.log
        self._edits = edits
        self._as_run = as_run
        self._explained = explained
        shown = (step for step in self._log.steps if step.index >= 0)
        self._inner = [step for step in shown if step.call is not None and isinstance(step.call.function, InnerPass)]

    def gradients(self, record: LivePass, others: Sequence[LiveHolder]) -> LiveGradients:
        if self._as_run and (record.by_user or not self._edits.toggles):
            return self._observed(record)
        return self._toggled_with_cuts(record) or self._toggled(record)

    def look_closer(self, record: LivePass, seen: LiveGradients, others: Sequence[LiveHolder], at_cuts: bool) -> None:
        if at_cuts:
            second_look.look_at_cuts(seen, partial(self._second_pass, record, cuts_as_sources=True))

    def settle(self, record: LivePass, seen: LiveGradients) -> None:
        seen.of_sources = dict.fromkeys(record.sources) | seen.of_sources
        seen.credit_sources([*record.roots, *(value for step in self._inner for value in step.inputs)])
        self._credit_inner_passes(seen)

    def unwatched(self, record: LivePass, seen: LiveGradients) -> list[LiveHolder]:
        return second_look.unwatched(record, seen)

    def complete_pass(self, trace: Trace, backward: BackwardPass, record: LivePass, seen: LiveGradients) -> None:
        backward.failures = list(map(self._explained, backward.failures))

    def _second_pass(
        self, record: LivePass, failed: Collection[LiveStep | None] = (), cuts_as_sources: bool = False
    ) -> LiveGradients:
        return second_pass(self._hooks.capture.keeper, self._edits, record, failed, cuts_as_sources)[0]

    def _observed(self, record: LivePass) -> LiveGradients:
        """Give what the pass showed, and what only a second one can: past an exception, or for other parameters."""
        first, pass_hooks = record.gradients, self._hooks.pass_hooks
        seen = Gradients(dict(first.of_sources), dict(first.arrived), dict(first.left), list(first.raised))
        is_finished = record in pass_hooks.finished
        has_others = any(holder.weight is not None and holder not in record.sources for holder in self._log.holders)
        is_complete = record in pass_hooks.complete or self._hooks.capture.keeper.is_repeat(record)
        if not is_finished or (has_others and not is_complete):
            second_look.complete(self._hooks.capture.run, record, seen, is_finished, partial(self._second_pass, record))
        return seen

    def _toggled(self, record: LivePass) -> LiveGradients:
        seen = self._second_pass(record)
        second_look.keep_lasting_failures(record, seen)
        return seen

    def _toggled_with_cuts(self, record: LivePass) -> LiveGradients | None:
        """Take one pass that also shows what reaches the cuts. None where the plain pass must be seen by itself."""
        if record.gradients.raised or not can_show_cuts_in_one_pass(record, self._log, self._edits):
            return None
        try:
            seen = self._second_pass(record, cuts_as_sources=True)
        except Exception:  # perhaps of an op that runs again only for the cuts
            return None
        seen.shows_cuts = True
        return None if seen.raised else seen

    def _credit_inner_passes(self, seen: LiveGradients) -> None:
        """Credit a second derivative's gradients to the inner pass, and not to the ops whose edges it uses."""
        for inner in self._inner:
            arrivals = [seen.arrived[value] for value in inner.outputs if value in seen.arrived]
            if not arrivals:
                continue
            is_nonfinite = not all(stats.is_finite for stats in arrivals)
            for (step, slot), stats in list(seen.left.items()):
                own = [seen.arrived[value] for value in step.outputs if value in seen.arrived]
                is_inherited = is_nonfinite and stats is not None and not stats.is_finite
                if step.position < inner.position and (not own or (is_inherited and all(s.is_finite for s in own))):
                    del seen.left[step, slot]
            for slot, value in enumerate(inner.inputs):
                if inner.call is not None and slot not in inner.call.blocked and value in seen.arrived:
                    seen.left[inner, slot] = seen.arrived[value]
