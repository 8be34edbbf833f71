"""A finished run in dynamic mode: its passes as the trace has them, and reruns under toggles."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from gradviz.backends import assemble
from gradviz.backends.again import NOT_COMPARED, NOT_REPEATED, needs_code, run_again
from gradviz.backends.edits import Edits
from gradviz.backends.log import Gradients, PassRecord, Step
from gradviz.backends.paddle import errors
from gradviz.backends.paddle.calls import InnerPass
from gradviz.backends.paddle.elements import MEASURES
from gradviz.backends.paddle.replay import second_pass
from gradviz.backends.run import Run, exclusive
from gradviz.trace.model import BackwardPass, Comparison, Failure, FailureKind, Toggles, Trace
from gradviz.trace.source import short_place

if TYPE_CHECKING:
    from gradviz.backends.paddle.recorder import Hooks

# Running the ops again cannot make these happen: they come from what the code did to the first graph.
_OF_THE_FIRST_GRAPH = (FailureKind.OVERWRITTEN, FailureKind.FREED)


class DynamicRecording:
    def __init__(
        self,
        run: Run,
        hooks: Hooks,
        trace: Trace,
        steps: list[Step],
        records: list[PassRecord],
        make_recorder: Callable[..., Any],
    ) -> None:
        self.run = run
        self.hooks = hooks
        self.trace = trace
        self._log = hooks.capture.log
        self._steps = steps
        self._records = records
        self._make_recorder = make_recorder
        self._unchecked = list(trace.unchecked)
        self._inner = [step for step in steps if step.call is not None and isinstance(step.call.function, InnerPass)]

    def add_passes(self, trace: Trace, edits: Edits, as_run: bool) -> None:
        """With `as_run`, what was observed is taken as it is."""
        for record in self._records:
            is_observed = as_run and (record.by_user or not edits.toggles)
            seen = self._completed(record, edits) if is_observed else self._toggled(record, edits)
            seen.of_sources = dict.fromkeys(record.sources) | seen.of_sources
            is_starved = any(seen.of_sources[holder] is None for holder in record.sources if holder.weight)
            if is_starved and not seen.raised:
                with suppress(Exception):  # Paddle builds no graph after a cut. This only adds evidence.
                    lit = second_pass(self._log, edits, record, lights_cuts=True)[0]
                    seen.arrived, seen.left = lit.arrived | seen.arrived, lit.left | seen.left
            trace.passes.append(self._backward_pass(record, seen))

    def rerun(self, toggles: Toggles) -> Trace:
        edits, wants_code = Edits.of(toggles, self.trace), needs_code(self.trace)
        trace = (
            run_again(self.run, self.trace, lambda run: self._make_recorder(run, edits, self)) if wants_code else None
        )
        if trace is None:
            trace = self._on_recorded_values(edits)
            trace.unchecked += [NOT_REPEATED] if wants_code else []
        if self.hooks.compiled.calls or self.run.options.verify:
            trace.unchecked.append(NOT_COMPARED)
        return trace

    def close(self) -> None:
        self._log.free()
        self.hooks.free()

    def explained(self, failure: Failure) -> Failure:
        """Paddle names the derivative that missed a value. The finding is about what took the value away."""
        failure, victim = errors.without_noise(failure), None if failure.node is None else self._steps[failure.node]
        if failure.kind is FailureKind.FREED:
            return replace(failure, hint=self._first_pass_through(victim), advice=errors.COMPUTE_AGAIN)
        if failure.kind is FailureKind.BACKWARD and victim is not None and victim.op == "rnn":
            return replace(failure, advice=errors.TRAINING_MODE) if victim.call.arguments[0][-1] is True else failure
        if failure.kind is not FailureKind.OVERWRITTEN:
            return errors.with_advice(failure)
        if victim is None or victim not in self.hooks.differentiation.overwritten:
            return replace(failure, kind=FailureKind.BACKWARD, advice=errors.OUT_OF_PLACE)
        value, edit = self.hooks.differentiation.overwritten[victim]
        which = "its own result" if value.step is victim else "its input"
        hint = f"That tensor is what the derivative of `{victim.op}`{_place(victim)} saved: {which}."
        return replace(failure, node=edit.index, stack=edit.stack, hint=hint, advice=errors.OUT_OF_PLACE)

    def _completed(self, record: PassRecord, edits: Edits) -> Gradients:
        """What the pass showed, and what only a second one can: past an exception, or for other parameters."""
        first, differentiation = record.gradients, self.hooks.differentiation
        seen = Gradients(dict(first.of_sources), dict(first.arrived), dict(first.left), list(first.raised))
        is_finished = record in differentiation.finished
        has_others = any(holder.weight is not None and holder not in record.sources for holder in self._log.holders)
        if is_finished and (record in differentiation.complete or not has_others):
            return seen
        try:
            again = second_pass(self._log, edits, record, [raised.step for raised in seen.raised])[0]
        except Exception:
            self.run.note_unchecked(f"The pass{_place(record)} could not be repeated to see all of its gradients.")
            seen.undecided += [root.step for root in record.roots]
            return seen
        if not is_finished:
            seen.raised = [r for r in seen.raised if r.step is not None or not again.raised] + again.raised
            again.raised = []
        seen.fill_in(again)
        return seen

    def _toggled(self, record: PassRecord, edits: Edits) -> Gradients:
        seen = second_pass(self._log, edits, record)[0]
        reached = {step for step, _ in seen.left}
        seen.raised += [r for r in record.gradients.raised if r.kind in _OF_THE_FIRST_GRAPH and r.step in reached]
        return seen

    def _backward_pass(self, record: PassRecord, seen: Gradients) -> BackwardPass:
        consumed = {step.inputs[slot] for step, slot in seen.left}.union(record.roots)
        consumed.update(value for step in self._inner for value in step.inputs)
        for holder, stats in seen.of_sources.items():
            if stats is not None:
                seen.arrived.update((value, stats) for value in holder.versions if value in consumed)
        self._credit_inner_passes(seen)
        starved = (holder for holder in record.sources if seen.of_sources[holder] is None)
        unwatched = [holder for holder in starved if not any(value.live.requires_grad for value in holder.versions)]
        backward = assemble.backward_pass(self._log, record, seen, unwatched, self._steps, MEASURES)
        backward.failures = [self.explained(failure) for failure in backward.failures]
        return backward

    def _credit_inner_passes(self, seen: Gradients) -> None:
        """A second derivative uses the edges of the ops that it differentiates. What it sends is not theirs."""
        for inner in self._inner:
            arrivals = [seen.arrived[value] for value in inner.outputs if value in seen.arrived]
            if not arrivals:
                continue
            is_spoiled = not all(stats.is_finite for stats in arrivals)
            for (step, slot), stats in list(seen.left.items()):
                own = [seen.arrived[value] for value in step.outputs if value in seen.arrived]
                is_inherited = is_spoiled and stats is not None and not stats.is_finite
                if step.position < inner.position and (not own or (is_inherited and all(s.is_finite for s in own))):
                    del seen.left[step, slot]
            for slot, value in enumerate(inner.inputs):
                if slot not in inner.call.blocked and value in seen.arrived:
                    seen.left[inner, slot] = seen.arrived[value]

    def _on_recorded_values(self, edits: Edits) -> Trace:
        first = self.trace
        trace = replace(first, passes=[], toggles=edits.toggles, unchecked=list(self._unchecked))
        trace.disagreements = [each for each in first.disagreements if each.comparison is not Comparison.COMPILED]
        with exclusive():
            self.add_passes(trace, edits, as_run=False)
        starved = (backward.gradients.get(name) is None for backward in trace.passes for name in backward.requested)
        if first.failure is not None and first.failure.about_missing_gradients and not any(starved):
            trace.failure = None
        if trace.failure is None or any(backward.failures for backward in first.passes):
            trace.failure = next((failure for backward in trace.passes for failure in backward.failures), None)
        return trace

    def _first_pass_through(self, victim: Step | None) -> str:
        earlier = (r for r in self._log.passes if victim and any(v in r.gradients.arrived for v in victim.outputs))
        first = next(earlier, None)
        return "" if first is None or first.gradients.raised else f"That was the pass{_place(first)}."


def _place(where: Step | PassRecord) -> str:
    return f" at {short_place(where.stack.source)}" if where.stack.source else ""
