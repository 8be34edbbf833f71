"""Differentiating the log, one op at a time and by JAX's own rules, so that every edge's gradient is seen."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np

from gradviz.backends.jax.forward.capture import Capture
from gradviz.backends.jax.forward.exits import refusal
from gradviz.backends.jax.forward.ops import IDENTITY, SUM, Op, Slots
from gradviz.backends.jax.log_types import JaxGradients, JaxPass, JaxRaised, JaxStep, JaxValue, op_of
from gradviz.backends.jax.measure import carries_gradient, gradient_like
from gradviz.backends.jax.vocabulary import CALLBACKS, FRAMEWORK, WHILE
from gradviz.record.edits import Edits
from gradviz.record.log import Gradients, Raised
from gradviz.trace.model import FailureKind
from gradviz.trace.roles import Role
from gradviz.trace.stats import Stats

# Only these may lack a rule, or have one that says "zero"; asking every op would double the tracing.
_WORTH_ASKING = frozenset({Role.OTHER, Role.ROUND, Role.SIGN, Role.COMPARE, Role.ONE_HOT, Role.RANDOM, Role.SPECTRAL})
# The ops that are known to have no reverse rule, and why.
_HINTS = {
    WHILE: "Reverse mode must know the number of steps in advance.",
    **dict.fromkeys(CALLBACKS, "A callback runs outside of JAX: write it with `jax.numpy`, or supply its derivative."),
}


@dataclass(slots=True)
class Activity:
    """What a differentiation follows: the values that would be tracers under it."""

    values: set[JaxValue]
    blocked: dict[JaxStep, Slots] = field(default_factory=dict)  # ops whose rule says that no derivative passes
    raised: list[JaxRaised] = field(default_factory=list)
    refused: list[tuple[Exception, JaxStep]] = field(default_factory=list)  # exits that JAX would not have allowed


class Swept(NamedTuple):
    seen: JaxGradients
    totals: dict[JaxValue, jax.Array]  # each value's gradient; in a lean run, only those that were wanted


class Sweeper:
    def __init__(self, capture: Capture, edits: Edits) -> None:
        self._capture = capture
        self._edits = edits

    def activity(self, steps: Sequence[JaxStep], sources: Iterable[JaxValue], forward_mode: bool = False) -> Activity:
        """Find the values that a differentiation by these sources follows, and what it would raise on the way."""
        edits = self._edits
        found = Activity({value for value in sources if carries_gradient(value.live) and not edits.stops(value.step)})
        active = found.values
        for step in steps:
            if edits.bridges and (bridge := edits.bridge(step, self._capture.log)) and bridge[0] in active:
                active.add(bridge[1])
            if active.isdisjoint(step.inputs) or step.link is not None:
                continue
            if step.rule is not None:
                _refuse_closure(step, found)
            elif step.role is Role.EXIT:
                if not found.refused and (error := refusal(step)):
                    found.refused.append((error, step))
            elif self._lets_through(step):
                active.update(self._varying_outputs(step, found, forward_mode))
        return found

    def backward(
        self,
        steps: Sequence[JaxStep],
        active: set[JaxValue],
        record: JaxPass,
        *,
        as_steps: bool = False,
        skip: Iterable[JaxStep | None] = (),
        after: Swept | None = None,
        wanted: Container[JaxValue] = (),
    ) -> Swept:
        """Take a backward pass. With `as_steps` its derivatives join the log. With `after` it continues that one.

        A lean run computes the forward values again, a part at a time, and raises `Gone` if it cannot.
        """
        known, passed = (after.totals, after.seen.left) if after else ({}, {})
        sweep = _Backward(self._capture, record, as_steps)
        sweep.totals.update(known)
        seeds = record.seeds or [gradient_like(np.ones(root.live.shape), root.live) for root in record.roots]
        for root, seed in zip(record.roots, seeds, strict=True):
            if root in active and root not in known and seed is not None:
                sweep.add(root, seed)
        skipped = set(skip)
        for step in reversed(steps):
            arriving = [sweep.totals.get(value) for value in step.outputs]
            if all(gradient is None for gradient in arriving):
                continue
            bridge = self._edits.bridge(step, self._capture.log) if self._edits.bridges else None
            if bridge and not self._edits.stops(step):
                if bridge[0] in active and bridge[0] not in known and bridge[1] in sweep.totals:
                    sweep.add(bridge[0], sweep.totals[bridge[1]].astype(bridge[0].live.dtype))
            else:
                slots = tuple(slot for slot in _slots(step, active) if (step, slot) not in passed)
                if slots and self._lets_through(step) and step not in skipped:
                    sweep.through(step, slots, arriving)
            if self._capture.keeper.is_lean:
                sweep.let_go([value for value in step.outputs if value not in wanted])
        return Swept(sweep.finish(known), sweep.totals)

    def forward(
        self, steps: Sequence[JaxStep], found: Activity, record: JaxPass, tangents: dict[JaxValue, jax.Array]
    ) -> None:
        """Carry the tangents from the sources to every active value, as steps of the log."""
        capture = self._capture
        for step in steps:
            wanted = tuple(slot for slot, value in enumerate(step.outputs) if value in found.values)
            slots = tuple(slot for slot in _slots(step, found.values) if step.inputs[slot] in tangents)
            if self._edits.bridges and (bridge := self._edits.bridge(step, capture.log)) and bridge[0] in tangents:
                tangents[bridge[1]] = tangents[bridge[0]]
            elif wanted and slots and step.call is not None:
                capture.keeper.recall.bring_back(step.inputs)
                inputs = [value.live for value in step.inputs]
                given = [tangents[step.inputs[slot]] for slot in slots]
                try:
                    pushed = step.call.push(inputs, slots, given, wanted)
                except Exception as error:
                    found.raised.append(Raised(FailureKind.NO_FORWARD_RULE, error, step))
                    return
                values = [*step.inputs, *(capture.value_of(tangent, step.stack) for tangent in given)]
                op = step.call.forward(len(inputs), slots, wanted)
                pushed = capture.add_derivative(f"{step.op}_jvp", op, values, pushed, step, record)
                tangents.update(zip((step.outputs[slot] for slot in wanted), pushed, strict=True))

    def _lets_through(self, step: JaxStep) -> bool:
        return step.call is not None and step.rule is None and not self._edits.is_stop(step)

    def _varying_outputs(self, step: JaxStep, found: Activity, forward_mode: bool) -> list[JaxValue]:
        floats = [value for value in step.outputs if carries_gradient(value.live)]
        if not (slots := _slots(step, found.values)):
            return []
        if step.role not in _WORTH_ASKING or not step.outputs:
            return floats
        try:
            varying = op_of(step).varying_outputs([value.live for value in step.inputs], slots)
        except Exception as error:
            kind = FailureKind.NO_FORWARD_RULE if forward_mode else FailureKind.NO_RULE
            found.raised.append(Raised(kind, error, step, _HINTS.get(step.op, "")))
            return floats
        if varying is None:
            return floats
        if not any(varying):
            found.blocked[step] = slots
        return [value for value, varies in zip(step.outputs, varying, strict=True) if varies]


class _Backward:
    def __init__(self, capture: Capture, record: JaxPass, as_steps: bool) -> None:
        self._capture = capture
        self._record = record
        self._as_steps = as_steps
        self._seen: JaxGradients = Gradients()
        # By the array's id, since one gradient is often both an edge's and a total.
        self._measured: dict[int, tuple[weakref.ref[jax.Array], Stats | None]] = {}
        self.totals: dict[JaxValue, jax.Array] = {}

    def add(self, value: JaxValue, gradient: jax.Array) -> None:
        if (before := self.totals.get(value)) is not None:
            gradient = self._logged("add_any", SUM, [], [before, gradient], SUM.run(before, gradient), value.step)[0]
        self.totals[value] = gradient

    def through(self, step: JaxStep, slots: Slots, arriving: list[jax.Array | None]) -> None:
        # Forward mode passes through a while loop, and the picture of such a pass is drawn by this reverse one.
        op = IDENTITY if step.op == WHILE and self._record.forward_mode else op_of(step)
        self._capture.keeper.recall.bring_back_in_turn(step.inputs, at=step)
        leaving = self._attempt(step, lambda: op.pull([value.live for value in step.inputs], slots, arriving))
        if leaving is None:
            return
        gradients = [gradient for gradient in leaving if gradient is not None]
        if self._as_steps and gradients:
            derivative = op.reverse(len(step.inputs), slots, tuple(each is not None for each in arriving))
            given = [each for each in arriving if each is not None]
            gradients = self._logged(f"{step.op}_vjp", derivative, step.inputs, given, gradients, step)
        rest = iter(gradients)
        for slot, gradient in zip(slots, leaving, strict=True):
            gradient = None if gradient is None else next(rest)
            self._seen.left[step, slot] = None if gradient is None else self._stats(gradient)
            if gradient is not None:
                self.add(step.inputs[slot], gradient)

    def let_go(self, values: Iterable[JaxValue]) -> None:
        """Keep only the statistics of these values' gradients, which the pass has left behind."""
        for value in values:
            if (total := self.totals.pop(value, None)) is not None and (stats := self._stats(total)):
                self._seen.arrived[value] = stats

    def finish(self, known: Container[JaxValue]) -> JaxGradients:
        seen = self._seen
        totals = self.totals.items()
        seen.arrived |= {v: stats for v, total in totals if v not in known and (stats := self._stats(total))}
        seen.of_sources = {holder: seen.arrived.get(holder.versions[0]) for holder in self._record.sources}
        return seen

    def _attempt(self, step: JaxStep, rule: Callable[[], list[Any]]) -> list[Any] | None:
        run = self._capture.run
        try:
            with run.journaled(FRAMEWORK, step.op, step.stack, backward=True):
                jax.block_until_ready(leaving := rule())  # as for an op, so that a failure is laid to this derivative
                return leaving
        except Exception as error:
            has_no_rule = step.op in _HINTS or isinstance(error, NotImplementedError)
            kind = FailureKind.NO_RULE if has_no_rule and step.role is not Role.CUSTOM else FailureKind.BACKWARD
            if self._record.forward_mode and kind is FailureKind.BACKWARD:
                self._seen.undecided.append(step)
            else:
                self._seen.raised.append(Raised(kind, error, step, _HINTS.get(step.op, "")))
            return None

    def _logged(
        self,
        name: str,
        op: Op,
        values: Sequence[JaxValue],
        arrays: Sequence[jax.Array],
        outputs: Sequence[jax.Array],
        of: JaxStep,
    ) -> list[jax.Array]:
        if not self._as_steps:
            return list(outputs)
        inputs = [*values, *(self._capture.value_of(array, of.stack) for array in arrays)]
        return self._capture.add_derivative(name, op, inputs, outputs, of, self._record)

    def _stats(self, gradient: jax.Array) -> Stats | None:
        known = self._measured.get(id(gradient))
        if known is None or known[0]() is not gradient:
            stats = self._capture.meter.measure(gradient)
            known = self._measured[id(gradient)] = (weakref.ref(gradient), stats and stats.shrink())
        return known[1]


def descent(values: Iterable[JaxValue], steps: Sequence[JaxStep]) -> set[JaxValue]:
    """Collect the values and all that these steps, which are in order, compute from them."""
    reached = set(values)
    for step in steps:
        if not reached.isdisjoint(step.inputs):
            reached.update(step.outputs)
    return reached


def _slots(step: JaxStep, active: set[JaxValue]) -> Slots:
    count = step.call.arguments if step.call else None
    return tuple([slot for slot, value in enumerate(step.inputs[:count]) if value in active])


def _refuse_closure(step: JaxStep, found: Activity) -> None:
    """Note the error that JAX raises if a function with a custom rule closes over a differentiated value."""
    assert step.rule is not None
    arguments = {step.rule.inputs[slot] for slot in _slots(step.rule, found.values)}
    if found.refused or all(value in arguments or value not in found.values for value in step.inputs):
        return
    message = f"The custom rule of `{step.rule.op}` closes over a differentiated value: pass that as an argument."
    found.refused.append((TypeError(message), step))
