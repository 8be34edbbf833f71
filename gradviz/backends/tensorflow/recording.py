"""A finished run, with its tensors: its passes as the trace has them, and reruns under toggles."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import replace
from io import StringIO
from typing import Any

from gradviz.backends import assemble
from gradviz.backends.edits import Edits
from gradviz.backends.log import Gradients, PassRecord, Step, ancestry
from gradviz.backends.patches import Patches
from gradviz.backends.protocol import Target
from gradviz.backends.run import Run, exclusive
from gradviz.backends.tensorflow import internals
from gradviz.backends.tensorflow.differentiation import Differentiator, blocked_slots
from gradviz.backends.tensorflow.hooks import Hooks
from gradviz.backends.tensorflow.measure import MEASURES
from gradviz.backends.tensorflow.replay import Replayer
from gradviz.backends.tensorflow.state import Moment
from gradviz.errors import UsageError
from gradviz.trace.model import Comparison, Toggles, Trace
from gradviz.trace.roles import Role

_NOT_REPEATED = (
    "The code did not run the same way a second time, so the toggles were applied to the recorded values: "
    "their effect on later steps and on inner gradients was not checked."
)


class TensorFlowRecording:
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
        self._steps = steps
        self._records = records
        self._make_recorder = make_recorder
        self._unchecked = list(trace.unchecked)
        self.first_values = self._first_values()

    def _first_values(self) -> Moment:
        capture = self.hooks.capture
        read = (holder for holder in capture.log.holders if holder.is_variable and holder.versions)
        first = {internals.tensor_id(holder.live.handle): (holder.live, holder.versions[0].live) for holder in read}
        return {key: pair for key, pair in (first | capture.variables.saved).items() if pair[1] is not None}

    def add_passes(self, trace: Trace, edits: Edits, as_run: bool) -> None:
        """With `as_run`, the user's own passes are taken as they were observed."""
        hooks, log = self.hooks, self.hooks.capture.log
        differentiator = Differentiator(Replayer(log, hooks.tapes.records, hooks.observer, edits), hooks.observer)
        asked = {holder for record in self._records for holder in record.sources}
        others = {h for h in log.holders if h.weight and (h.weight.trainable or h.weight.named) and h not in asked}
        known: dict[str, tuple[int, ...]] = {}
        for record in self._records:
            was_observed = as_run and record.by_user and not record.forward_mode
            seen = record.gradients if was_observed else differentiator.run(record)
            differentiator.look_closer(record, seen, others)
            unwatched = hooks.tapes.unwatched(record, seen)
            trace.passes.append(assemble.backward_pass(log, record, seen, unwatched, self._steps, MEASURES))
            self._ask_dark_ops(record, seen, known)

    def _ask_dark_ops(self, record: PassRecord, seen: Gradients, known: dict[str, tuple[int, ...]]) -> None:
        if None in seen.of_sources.values():
            for value in ancestry(record.roots):
                if value.derived and value not in seen.arrived and value.step.index >= 0:
                    self.trace.nodes[value.step.index].blocked = blocked_slots(value.step, known)

    def rerun(self, toggles: Toggles) -> Trace:
        edits = Edits.of(toggles, self.trace)
        needs_code = self._needs_code()
        trace = self._run_again(edits) if needs_code else None
        if trace is None:
            trace = self._differentiate_again(edits)
            trace.unchecked += [_NOT_REPEATED] if needs_code else []
        if len(self.trace.unchecked) > len(self._unchecked) or self.hooks.functions.calls or self.run.options.verify:
            trace.unchecked.append("A rerun does not repeat the comparisons with compiled code or finite differences.")
        return trace

    def _needs_code(self) -> bool:
        """Whether a toggle can change forward values, or how far the code gets."""
        if self.hooks.sessions.has_work:
            return False
        has_inner_pass = any(step.during is not None and step.role is not Role.GRADIENT for step in self._steps)
        ended_early = self.trace.failure is not None and any(record.by_user for record in self._records)
        return has_inner_pass or ended_early or any(record.by_user for record in self._records[:-1])

    def _differentiate_again(self, edits: Edits) -> Trace:
        kept = [each for each in self.trace.disagreements if each.comparison is not Comparison.COMPILED]
        trace = replace(
            self.trace, passes=[], toggles=edits.toggles, unchecked=list(self._unchecked), disagreements=kept
        )
        with exclusive(), Patches() as patches, internals.eager_mode():
            self.hooks.install_quietly(patches)
            self.add_passes(trace, edits, as_run=False)
        old = self.trace.failure
        stays = old is not None and not any(backward.failures for backward in self.trace.passes)
        if old is not None and old.about_missing_gradients:
            stays = any(
                backward.gradients.get(name) is None for backward in trace.passes for name in backward.requested
            )
        trace.failure = old if stays else next((f for backward in trace.passes for f in backward.failures), None)
        return trace

    def _run_again(self, edits: Edits) -> Trace | None:
        """Run the code from the state that it had. None if it then saw other data, or is no longer the same code."""
        first = self.run.target
        run = Run(Target(first.call_again or first.call, names=first.names), replace(self.run.options, journal=None))
        run.stacks.inherit_caller(self.run.stacks)
        try:
            with redirect_stdout(StringIO()):
                again = run.record(lambda run: self._make_recorder(run, edits, self))
        except UsageError:
            return None
        trace = again.trace
        for tensor in trace.tensors:
            if tensor.value is not None:
                tensor.value.shrink()
        again.close()
        return trace if trace.passes and self._starts_alike(trace) else None

    def _starts_alike(self, trace: Trace) -> bool:
        """The values before the first gradient cannot depend on a toggle."""
        end = min(record.end for record in self.hooks.capture.log.passes)
        before = {step.id for step in self._steps if step.position < end and step.role is not Role.EXIT}
        new = {node.id: node for node in trace.nodes if node.id in before}
        last = next((n for n in reversed(self.trace.nodes) if n.id in before and n.inputs and n.outputs), None)
        if last is None or last.id not in new:
            return False
        pairs = ((node, new[node.id]) for node in self.trace.nodes if node.id in new and node.outputs and node.inputs)
        values = (
            (self.trace.tensors[a.outputs[0]].value, trace.tensors[b.outputs[0]].value) for a, b in pairs if b.outputs
        )
        return all(
            math.isclose(old.norm, now.norm, rel_tol=1e-3, abs_tol=1e-5) or not old.is_finite
            for old, now in values
            if old is not None and now is not None
        )

    def close(self) -> None:
        capture = self.hooks.capture
        capture.log.free()
        capture.origins.clear()
        capture.draws.outputs.clear()
        self.hooks.functions.calls.clear()
        self.hooks.tapes.records.clear()
        self.first_values = {}
