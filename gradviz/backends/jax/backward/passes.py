"""A run's backward passes for the trace: as they were observed, or differentiated op by op."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import jax
import jax.numpy as jnp

from gradviz.backends.jax.backward.differentiation import Activity, Sweeper, Swept, descent
from gradviz.backends.jax.backward.transforms import Transforms
from gradviz.backends.jax.errors import advised
from gradviz.backends.jax.forward.capture import Capture
from gradviz.backends.jax.log_types import JaxGradients, JaxHolder, JaxPass, JaxStep
from gradviz.backends.jax.measure import carries_gradient
from gradviz.record.backend import Differentiator
from gradviz.record.edits import Edits
from gradviz.record.failures import at_line
from gradviz.record.keeping.recall import Gone
from gradviz.record.log import ancestry
from gradviz.record.passes import prefer_tangent, worst_tangent
from gradviz.trace.model import BackwardPass, Trace


class JaxDifferentiator(Differentiator):
    def __init__(self, capture: Capture, transforms: Transforms, edits: Edits, as_run: bool) -> None:
        self.capture = capture
        self.refused: list[tuple[Exception, JaxStep]] = []  # what `jax.grad` would raise, and where
        self._transforms = transforms
        self._sweeper = Sweeper(capture, edits)
        self._as_run = as_run
        self._taken: dict[JaxPass, tuple[Swept | None, Activity]] = {}

    def steps_of(self, record: JaxPass) -> list[JaxStep]:
        return self._transforms.runs[record].steps if record.by_user else self.capture.log.steps

    def differentiate(self, record: JaxPass, steps: Sequence[JaxStep]) -> tuple[Swept, Activity]:
        sources = (holder.versions[0] for holder in record.sources)
        activity = self._sweeper.activity(steps, sources, record.forward_mode)
        swept = self._sweeper.backward(steps, activity.values, record, skip=[each.step for each in activity.raised])
        swept.seen.raised[:0] = activity.raised
        return swept, activity

    def gradients(self, record: JaxPass, others: Sequence[JaxHolder]) -> JaxGradients:
        if self._as_run and record.by_user and not record.forward_mode:
            self._taken[record] = None, self._transforms.runs[record].activity
            return record.gradients
        swept, activity = self.differentiate(record, self.steps_of(record))
        self._taken[record] = None if self.capture.keeper.is_lean else swept, activity
        if self._as_run and record.forward_mode:
            swept.seen.raised = record.gradients.raised or swept.seen.raised
            prefer_tangent(worst_tangent(record, self.capture.meter.of_value), record, swept.seen)
        return swept.seen

    def look_closer(self, record: JaxPass, seen: JaxGradients, others: Sequence[JaxHolder], at_cuts: bool) -> None:
        if not (at_cuts or others):
            return
        steps = sorted({value.step for value in ancestry(record.roots)}, key=lambda step: step.position)
        reached = descent((holder.versions[0] for holder in (*record.sources, *others)), steps)
        floats = {value for value in reached if carries_gradient(value.live) and not value.on_host}
        try:
            second = self._sweeper.backward(
                steps, floats, replace(record, sources=list(others)), after=self._taken[record][0]
            )
        except Gone:
            self.capture.run.note_unchecked(
                f"The pass{at_line(record.stack)} was not repeated to see what reaches its cuts: its arrays are gone."
            )
            return
        seen.fill_in(second.seen)

    def complete_pass(self, trace: Trace, backward: BackwardPass, record: JaxPass, seen: JaxGradients) -> None:
        _, activity = self._taken.pop(record)
        for step, slots in activity.blocked.items():
            if step.index >= 0:
                trace.nodes[step.index].blocked = slots
        backward.failures = [advised(failure, trace) for failure in backward.failures]
        self.refused += [each for each in activity.refused if record.by_user or _is_in_a_function(each[1])]
        if not record.by_user:
            self.refused += _integer_refusals(record)


def _is_in_a_function(step: JaxStep) -> bool:
    """Say whether a step is in a function. A cell may print its loss, since `jax.grad` would not wrap the cell."""
    return step.stack.source is not None and step.stack.source._function != "<module>"


def _integer_refusals(record: JaxPass) -> list[tuple[Exception, JaxStep]]:
    """Find the error that `jax.grad` raises for the first parameter that is an integer, if there is one."""
    for value in (holder.versions[0] for holder in record.sources if not carries_gradient(holder.live)):
        try:
            jax.grad(jnp.sum)(jnp.zeros((), value.live.dtype))
        except TypeError as error:
            return [(error, value.step)]
    return []
