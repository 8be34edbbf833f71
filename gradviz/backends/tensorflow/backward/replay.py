"""Differentiating again without running a forward op: the logged tensors are put on a fresh tape."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import tensorflow as tf

from gradviz.backends.tensorflow import internals
from gradviz.backends.tensorflow.backward.light_tapes import Checkpoint, record_lightly
from gradviz.backends.tensorflow.backward.observer import Observer
from gradviz.backends.tensorflow.forward.capture import Capture, tagged
from gradviz.backends.tensorflow.holds import FILLERS, values_in, with_tensors
from gradviz.backends.tensorflow.log_types import (
    Call,
    TfHolder,
    TfPass,
    TfStep,
    TfTensor,
    TfValue,
)
from gradviz.backends.tensorflow.measure import carries_gradient
from gradviz.record.edits import Edits
from gradviz.record.log import ancestry
from gradviz.trace.roles import Role


@dataclass(slots=True)
class TapeRecord:
    number: int
    start: int  # in the log
    watches_variables: bool
    watched: list[tuple[int, Any]] = field(default_factory=list)  # from which position, and which tensor or handle


@dataclass(frozen=True, slots=True)
class Substitute:
    """One op with this backward function, in place of the steps from `start` to `end`."""

    start: int
    end: int
    inputs: list[TfTensor]
    outputs: list[TfTensor]
    backward: Callable[..., Any]

    def record(self) -> None:
        internals.plain_record_operation("Compiled", self.outputs, self.inputs, self.backward)


def source_of(holder: TfHolder) -> Any:
    """Get the tensor by which a tape knows the parameter."""
    return holder.live.handle if holder.is_variable else holder.live


def pull_through(step: TfStep, slots: Sequence[int], arriving: Sequence[TfTensor]) -> list[TfTensor]:
    """Run one step's derivative, for these inputs."""
    if step.op in FILLERS:
        return [arriving[slot] for slot in slots]
    assert step.call is not None
    call = with_tensors(step.call)
    pairs = zip(call.outputs, arriving, strict=True)
    given = [tf.zeros_like(output) if each is None and carries_gradient(output) else each for output, each in pairs]
    if call.backward is not None:
        leaving = call.backward(*given)
    else:
        skipped = tuple(slot for slot in range(len(call.inputs)) if slot not in slots)
        leaving = internals.run_gradient_rule(call.op, call.attrs, call.inputs, call.outputs, given, skipped)
    listed = dict(enumerate(leaving if isinstance(leaving, list | tuple) else [leaving]))
    return [None if listed.get(slot) is None else tf.convert_to_tensor(listed[slot]) for slot in slots]


class Replayer:
    def __init__(self, capture: Capture, tapes: Mapping[int, TapeRecord], observer: Observer, edits: Edits) -> None:
        self._capture = capture
        self._log = capture.log
        self._tapes = tapes
        self._observer = observer
        self._edits = edits

    def gradients(
        self,
        record: TfPass,
        sources: Sequence[Any],
        extra: Iterable[Any] = (),
        substitute: Substitute | None = None,
    ) -> Any:
        tensors = iter(self.tensors_of([root for root in record.roots if not root.holder]))
        roots = [source_of(root.holder) if root.holder else next(tensors) for root in record.roots]
        tape = self.tape_for(record, extra, substitute)
        return internals.plain_tape_gradient(tape, roots, list(sources), record.seeds)

    def tensors_of(self, values: Sequence[TfValue]) -> list[TfTensor]:
        """Get the tensors by which the next tape will know these values, provided that the caller holds them."""
        return self._capture.tensors_of(values)

    def stopped_values(self, record: TfPass) -> list[TfValue]:
        """List the results of the ops that a toggle stops."""
        return [value for step in self._stopped(record) if step.call is not None for value in step.outputs]

    def within_stops(self, record: TfPass) -> list[TfValue]:
        """List what the roots were computed from, up to the stops that hold under the toggles."""
        ends_at = None if self._edits.bridges else self._edits.is_stop  # a bridge may lead round a stop
        return list(ancestry(record.roots, ends_at=ends_at))

    def tape_for(
        self,
        record: TfPass,
        extra: Iterable[Any] = (),
        substitute: Substitute | None = None,
        persistent: bool = False,
    ) -> Any:
        """Make a tape that holds what the pass's own held, as edited, and also follows `extra`.

        No other tape may be active, and the caller holds the tensors of the roots.
        """
        original = self._tapes[record.tape]
        stopped_leaves = {value for step in self._stopped(record) if step.call is None for value in step.outputs}
        with internals.outside_forward_mode():
            tape = internals.new_tape(persistent, False)
            try:
                for tensor in extra:
                    internals.watch(tape, tensor)
                if original.watches_variables:
                    for holder in self._log.holders:
                        if holder.is_variable and holder.live.trainable:
                            internals.watch(tape, holder.live.handle)
                watches = original.watched[::-1]
                checkpoints: dict[int, Checkpoint] = {}
                for step, call in self._calls(self._taped_steps(record, substitute)):
                    while watches and watches[-1][0] <= step.position:
                        internals.watch(tape, watches.pop()[1])
                    if substitute is not None and step.position >= substitute.end:
                        substitute.record()
                        substitute = None
                    self._record(step, call, stopped_leaves, checkpoints)
                if substitute is not None:
                    substitute.record()
                for _, tensor in watches:
                    internals.watch(tape, tensor)
            finally:
                internals.pop_tape(tape)
        return tape

    def _stopped(self, record: TfPass) -> list[TfStep]:
        stop = self._edits.toggles.stop
        return [step for step in self._log.steps[: record.end] if step.id in stop] if stop else []

    def _taped_steps(self, record: TfPass, substitute: Substitute | None) -> list[TfStep]:
        """List the steps to put on the tape. In a lean run, where each must be computed again, only the useful ones."""
        edits, start = self._edits, self._tapes[record.tape].start
        replaced = range(0) if substitute is None else range(substitute.start, substitute.end)

        def is_taped(step: TfStep) -> bool:
            if step.call is None or record.tape not in step.tapes or not step.outputs or edits.stops(step):
                return False
            # The gradient must not go round a stopped rule, through the ops inside it.
            return start <= step.position < record.end and not (step.rule is not None and edits.stops(step.rule))

        self._capture.keeper.tidy()
        steps = self._behind(record, is_taped) if self._capture.keeper.is_lean else self._log.steps[start : record.end]
        return [step for step in steps if is_taped(step) and step.position not in replaced]

    def _behind(self, record: TfPass, is_taped: Callable[[TfStep], bool]) -> list[TfStep]:
        """List the steps that a gradient from the roots may get to, in their order."""
        found: set[TfStep] = set()
        todo = list(record.roots)
        while todo:
            step = todo.pop().step
            if step in found or step.call is None or not is_taped(step):
                continue
            if (bridge := self._edits.bridge(step, self._log)) is not None:
                todo.append(bridge[0])
            elif self._edits.is_stop(step) or not any(carries_gradient(value.live) for value in step.outputs):
                continue
            found.add(step)
            todo += values_in(step.call)
        return sorted(found, key=lambda step: step.position)

    def _calls(self, steps: Sequence[TfStep]) -> Iterator[tuple[TfStep, Call]]:
        """Give each step's call with its tensors. Those that are computed again are held until their last use."""
        if not self._capture.keeper.is_lean:
            yield from ((step, with_tensors(step.call)) for step in steps if step.call is not None)
            return
        needs = {step: self._needs_of(step) for step in steps}
        uses = Counter(value for values in needs.values() for value in values)
        held: dict[TfValue, TfTensor] = {}
        for step, values in needs.items():
            held.update(zip(values, self.tensors_of(values), strict=True))
            yield step, self._capture.calls_of([step])[0]
            uses.subtract(values)
            for value in values:
                if not uses[value]:
                    del held[value]

    def _needs_of(self, step: TfStep) -> list[TfValue]:
        assert step.call is not None
        return list(dict.fromkeys((*values_in(step.call), *(self._edits.bridge(step, self._log) or ()))))

    def _record(
        self, step: TfStep, call: Call, stopped_leaves: set[TfValue], checkpoints: dict[int, Checkpoint]
    ) -> None:
        edits = self._edits
        inputs = call.inputs
        if not stopped_leaves.isdisjoint(step.inputs):
            # A stopped leaf has no op to leave out, so its consumers are given a tensor that nobody watches.
            cut = [value in stopped_leaves for value in step.inputs]
            inputs = [
                internals.untaped_copy(t) if slot < len(cut) and cut[slot] else t for slot, t in enumerate(inputs)
            ]
        if edits.bridges and (bridge := edits.bridge(step, self._log)) is not None:
            entry, result = self.tensors_of(bridge)
            internals.plain_record_operation(step.op, [result], [entry], self._passing_through(step, entry.dtype))
        elif call.backward is not None:
            internals.plain_record_operation(call.op, call.outputs, inputs, self._observer.watched(step, call.backward))
        elif step.role is not Role.STOP:
            if not (
                self._capture.keeper.is_lean and self._record_lightly(step, replace(call, inputs=inputs), checkpoints)
            ):
                internals.record_on_tapes(call.op, inputs, tagged(call.attrs, step), call.outputs, "")
        elif edits.releases(step):
            internals.record_on_tapes("Identity", inputs, tagged(call.attrs, step), call.outputs, "")

    def _record_lightly(self, step: TfStep, call: Call, checkpoints: dict[int, Checkpoint]) -> bool:
        capture, checkpoint = self._capture, None
        if call.checkpoint is not None:
            checkpoint = checkpoints.setdefault(call.checkpoint, capture.checkpoint_from(call.checkpoint))
            checkpoint.keep(step)
        return record_lightly(step, call, checkpoint, capture.values, self._observer.watched)

    def _passing_through(self, step: TfStep, dtype: Any) -> Callable[[Any], list[Any]]:
        """Make the backward function of a bridged cut, which hands the gradient on unchanged."""
        observed = self._observer.watched(step, lambda gradient: [])

        def backward(gradient: TfTensor) -> list[Any]:
            observed(gradient)
            return [tf.cast(gradient, dtype)]

        return backward
