"""A finished run, with its tensors: its passes as the trace has them, and reruns under toggles."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from gradviz.backends import assemble
from gradviz.backends.again import NOT_COMPARED, NOT_REPEATED, needs_code, run_again
from gradviz.backends.edits import Edits
from gradviz.backends.log import Gradients, Holder, PassRecord, Step, ancestry
from gradviz.backends.run import Run, exclusive
from gradviz.backends.torch import internals
from gradviz.backends.torch.assembly import Reader
from gradviz.backends.torch.errors import op_named_in, with_advice
from gradviz.backends.torch.hooks import Hooks
from gradviz.backends.torch.second_pass import SecondPass
from gradviz.backends.torch.state import State
from gradviz.trace.model import BackwardPass, Comparison, Failure, FailureKind, Toggles, Trace
from gradviz.trace.source import short_place

# Running the ops again cannot make these happen: they come from what the code did to the first graph.
_OF_THE_FIRST_GRAPH = (FailureKind.OVERWRITTEN, FailureKind.FREED)


class TorchRecording:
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
        self._reader = Reader()
        self._unchecked = list(trace.unchecked)

    def add_passes(self, trace: Trace, edits: Edits, as_run: bool) -> None:
        """With `as_run`, what was observed is taken as it is."""
        second = SecondPass(self._log, self.hooks.capture.values.hooks, edits)
        weighted = [holder for holder in self._log.holders if holder.weight is not None]
        asked = {holder for record in self._records for holder in record.sources}
        others = [h for h in weighted if h not in asked and h.weight and (h.weight.trainable or h.weight.named)]
        for record in self._records:
            if record.forward_mode:
                seen = self._look_at_cuts(record, self._in_reverse(record, second, others, as_run), second)
            elif as_run and (record.by_user or not edits.toggles):
                seen = self._look_at_cuts(record, self._completed(record, second, others), second)
            else:
                seen = self._toggled(record, second, weighted if record in self.hooks.training.accumulating else others)
            trace.passes.append(self._backward_pass(record, seen))

    def rerun(self, toggles: Toggles) -> Trace:
        edits, wants_code = Edits.of(toggles, self.trace), needs_code(self.trace)
        trace = None
        if wants_code and not self.hooks.differentiation.has_transformed_pass:
            trace = run_again(self.run, self.trace, lambda run: self._make_recorder(run, edits, self))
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
        """Autograd names the derivative that missed a value. The finding is about what took the value away."""
        victim = None if failure.node is None else self._steps[failure.node]
        if failure.kind is FailureKind.FREED:
            return replace(failure, hint=self._first_pass_through(victim), advice=_COMPUTE_AGAIN)
        if failure.kind is FailureKind.NO_RULE and victim is not None and victim.during is not None:
            step = op_named_in(failure.exception, victim.during.roots) or victim
            hint = f"It has a first derivative, but the gradient taken{_place(victim)} is differentiated again."
            return replace(failure, node=step.index, stack=step.stack, hint=hint, advice=_NO_SECOND_RULE)
        if "NoneType" in failure.exception and self.hooks.training.has_missed_gradient:
            return replace(failure, advice=_NO_LEAF)
        if failure.kind is not FailureKind.OVERWRITTEN or victim is None:
            return with_advice(failure)
        if victim not in self.hooks.differentiation.overwritten:
            return replace(failure, kind=FailureKind.BACKWARD, advice=_OUT_OF_PLACE)
        value, edit = self.hooks.differentiation.overwritten[victim]
        which = "its own result" if value.step is victim else "its input"
        hint = f"That tensor is what the derivative of `{victim.op}`{_place(victim)} saved: {which}."
        advice = _OUT_OF_PLACE if value.holder is None else _STEP_LAST
        return replace(failure, node=edit.index, stack=edit.stack, hint=hint, advice=advice)

    def _completed(self, record: PassRecord, second: SecondPass, others: list[Holder]) -> Gradients:
        """What the pass showed, and what only a second one can: past an exception, or inside a checkpoint."""
        differentiation = self.hooks.differentiation
        seen = replace(
            record.gradients, of_sources=dict(record.gradients.of_sources), raised=list(record.gradients.raised)
        )
        is_finished = record in differentiation.finished
        for holder in (*record.sources, *others):  # `backward` hands nothing to a tensor that is no leaf
            if holder.versions and holder.versions[-1] in seen.arrived:
                seen.of_sources.setdefault(holder, seen.arrived[holder.versions[-1]])
        if is_finished:
            seen.of_sources = dict.fromkeys(record.sources) | seen.of_sources
        is_full = (
            is_finished and record in self.hooks.training.accumulating and not any(h.is_source for h in record.sources)
        )
        missing = [] if is_full else [holder for holder in others if holder.versions and holder not in seen.of_sources]
        if not is_finished or missing or differentiation.has_reentrant_checkpoint:
            try:
                again = second.run(record, [*record.sources, *missing], [raised.step for raised in seen.raised])
            except Exception:
                self.run.note_unchecked(f"The pass{_place(record)} could not be repeated to see all of its gradients.")
                seen.undecided += [root.step for root in record.roots]
            else:
                if not is_finished:
                    seen.raised = [r for r in seen.raised if r.step is not None or not again.raised] + again.raised
                    again.raised = []
                seen.fill_in(again)
        return seen

    def _toggled(self, record: PassRecord, second: SecondPass, others: list[Holder]) -> Gradients:
        holders = list(dict.fromkeys([*record.sources, *others]))
        is_lit = second.will_starve(record)  # then one pass also shows what arrives at the cuts
        seen = second.run(record, holders, lights_cuts=is_lit)
        if is_lit and seen.raised:
            is_lit, seen = False, second.run(record, holders)
        lasting = [r for r in record.gradients.raised if r.kind in _OF_THE_FIRST_GRAPH and r.step is not None]
        seen.raised += [
            r for r in lasting if r.step and any((r.step, slot) in seen.left for slot in range(len(r.step.inputs)))
        ]
        return seen if is_lit else self._look_at_cuts(record, seen, second)

    def _in_reverse(self, record: PassRecord, second: SecondPass, others: list[Holder], as_run: bool) -> Gradients:
        """Reverse mode shows where a tangent goes, but only the tangent itself says if it is finite."""
        tangents = [stats for value in record.results if value is not None and (stats := self._reader.stats(value))]
        worst = next((stats for stats in tangents if not stats.is_finite), tangents[0] if tangents else None)
        try:
            seen = second.run(record, [*record.sources, *others])
        except Exception:
            if not as_run:
                raise
            seen = Gradients(undecided=[root.step for root in record.roots])
        seen.undecided += [raised.step for raised in seen.raised if raised.step is not None]
        is_trusted, seen.raised = not seen.undecided, []
        for holder in record.sources if as_run else ():
            stats = seen.of_sources.get(holder)
            if not is_trusted or (stats is not None and worst is not None and stats.is_finite != worst.is_finite):
                seen.of_sources[holder] = worst
        return seen

    def _look_at_cuts(self, record: PassRecord, seen: Gradients, second: SecondPass) -> Gradients:
        """Autograd builds no graph after a cut, so it never shows the gradient that would arrive there."""
        is_starved = any(seen.of_sources.get(holder) is None for holder in record.sources if holder.weight is not None)
        if is_starved and not seen.raised and record.roots:
            with suppress(Exception):  # it only adds evidence
                lit = second.run(record, [], lights_cuts=True)
                seen.arrived, seen.left = lit.arrived | seen.arrived, lit.left | seen.left
        return seen

    def _backward_pass(self, record: PassRecord, seen: Gradients) -> BackwardPass:
        # An applied pass's results stand in the trace as leaves, also where a later pass went through them.
        seen.left = {(step, slot): stats for (step, slot), stats in seen.left.items() if step.inputs}
        consumed = {step.inputs[slot] for step, slot in seen.left}.union(record.roots)
        for holder, stats in seen.of_sources.items():
            if stats is not None:
                seen.arrived.update((value, stats) for value in holder.versions if value in consumed)
        unwatched = [
            holder
            for holder in record.sources
            if seen.of_sources.get(holder) is None
            and not record.forward_mode
            and not any(v.live.requires_grad for v in holder.versions)
        ]
        backward = assemble.backward_pass(self._log, record, seen, unwatched, self._steps, self._reader.measures)
        undecided = {value.holder for value in ancestry(v for step in seen.undecided for v in step.inputs)}
        backward.unknown |= {
            h.weight.name for h in record.sources if h.weight and h in undecided and h not in seen.of_sources
        }
        backward.failures = [self.explained(failure) for failure in backward.failures]
        return backward

    def _on_recorded_values(self, edits: Edits) -> Trace:
        first = self.trace
        trace = replace(first, passes=[], toggles=edits.toggles, unchecked=list(self._unchecked))
        trace.disagreements = [each for each in first.disagreements if each.comparison is not Comparison.COMPILED]
        # An optimizer skips a parameter without a gradient, and would not once a toggle has given it one.
        skipped = [name for each in first.passes for name in each.requested if each.gradients.get(name) is None]
        trace.updates = [replace(each, parameters=(*each.parameters, *skipped)) for each in first.updates]
        state = State()  # a custom Function may draw random numbers
        with exclusive(), internals.unseen():
            state.keep_streams()
            try:
                self.add_passes(trace, edits, as_run=False)
            finally:
                state.restore()
        starved = (backward.gradients.get(name) is None for backward in trace.passes for name in backward.requested)
        if first.failure is not None and first.failure.about_missing_gradients and not any(starved):
            trace.failure = None
        if trace.failure is None or any(backward.failures for backward in first.passes):
            trace.failure = next((failure for backward in trace.passes for failure in backward.failures), None)
        return trace

    def _first_pass_through(self, victim: Step | None) -> str:
        if victim is None or victim.label:
            return "It was computed before the check, and each step's pass goes through it." if victim else ""
        earlier = (r for r in self._log.passes if any(value in r.gradients.arrived for value in victim.outputs))
        first = next(earlier, None)
        return "" if first is None or first.gradients.raised else f"That was the pass{_place(first)}."


_OUT_OF_PLACE = "Write it out of place (`x = x + y` for `x += y`, `inplace=False`), or edit a `.clone()`."
_NO_SECOND_RULE = (
    "Write this op out in basic ops. Attention does so by itself inside "
    "`with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):`."
)
_NO_LEAF = (
    "Autograd fills `.grad` only for leaves. Call `.requires_grad_()` last, after any scaling or `.to()`; "
    "for an activation, call `.retain_grad()` before the backward pass."
)
_STEP_LAST = (
    "Call every `backward()` that needs these weights before they are updated, or run the forward pass again after it."
)
_COMPUTE_AGAIN = (
    "If the value is carried over from an earlier step, `.detach()` it there or compute it again in each step. "
    "If two losses share it, add them and call `backward()` once, or pass `retain_graph=True` the first time."
)


def _place(where: Step | PassRecord) -> str:
    return f" at {short_place(where.stack.source)}" if where.stack.source else ""
