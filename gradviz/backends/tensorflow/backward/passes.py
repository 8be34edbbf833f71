"""A run's backward passes for the trace: as they were observed on the code's own tapes, or on a fresh one."""

from __future__ import annotations

from collections.abc import Container, Sequence

import tensorflow as tf

from gradviz.backends.tensorflow import internals
from gradviz.backends.tensorflow.backward.replay import Replayer
from gradviz.backends.tensorflow.backward.second_pass import SecondPass
from gradviz.backends.tensorflow.forward.capture import Capture
from gradviz.backends.tensorflow.forward.hooks import Hooks
from gradviz.backends.tensorflow.holds import values_in
from gradviz.backends.tensorflow.log_types import (
    TfGradients,
    TfHolder,
    TfPass,
    TfStep,
    TfValue,
)
from gradviz.backends.tensorflow.measure import value_stats
from gradviz.record.backend import Differentiator
from gradviz.record.edits import Edits
from gradviz.record.keeping.recall import Gone
from gradviz.record.log import Gradients, ancestry
from gradviz.record.passes import worst_tangent
from gradviz.trace.model import BackwardPass, Trace
from gradviz.trace.roles import Role

# Of an op with any other role, the role already says where gradients pass.
_MAY_BLOCK = (Role.OTHER, Role.ROUND, Role.RANDOM, Role.ONE_HOT)


class TensorFlowDifferentiator(Differentiator):
    def __init__(self, hooks: Hooks, edits: Edits, as_run: bool, reached: dict[TfPass, Container[TfValue]]) -> None:
        """`reached` is where each pass's gradient came without toggles. It is filled in if `as_run`."""
        self._capture = hooks.capture
        self._tapes = hooks.tapes
        replayer = Replayer(hooks.capture, hooks.tapes.records, hooks.observer, edits)
        self._second = SecondPass(replayer, hooks.observer)
        self._as_run = as_run
        self._reached = reached
        self._blocked_by_op: dict[str, tuple[int, ...]] = {}

    def gradients(self, record: TfPass, others: Sequence[TfHolder]) -> TfGradients:
        was_observed = self._as_run and record.by_user and not record.forward_mode
        try:
            seen = record.gradients if was_observed else self._second.run(record, self._reached.get(record))
        except Gone:
            if not (self._as_run and record.forward_mode):
                raise
            seen = Gradients(dict.fromkeys(record.sources, worst_tangent(record, value_stats)))
        if self._as_run:
            self._reached[record] = seen.arrived
        return seen

    def look_closer(self, record: TfPass, seen: TfGradients, others: Sequence[TfHolder], at_cuts: bool) -> None:
        try:
            self._second.look_closer(record, seen, others, at_cuts)
        except Gone:
            seen.undecided += [root.step for root in record.roots]

    def unwatched(self, record: TfPass, seen: TfGradients) -> list[TfHolder]:
        return self._tapes.unwatched(record, seen)

    def complete_pass(self, trace: Trace, backward: BackwardPass, record: TfPass, seen: TfGradients) -> None:
        """Ask the ops that no gradient reached which inputs they would block, to find a cut behind a cut."""
        if None in seen.of_sources.values():
            for value in ancestry(record.roots):
                if value.derived and value not in seen.arrived and value.step.index >= 0:
                    trace.nodes[value.step.index].blocked = _blocked_slots(
                        value.step, self._capture, self._blocked_by_op
                    )


def _blocked_slots(step: TfStep, capture: Capture, known: dict[str, tuple[int, ...]]) -> tuple[int, ...]:
    """Ask the op's own rule, for an op that no gradient reached, which inputs it would pass nothing to."""
    call = step.call
    if call is None or call.backward is not None or step.role not in _MAY_BLOCK:
        return ()
    if call.op not in known:
        if not capture.keeper.recall.is_possible(values_in(call)):  # another op of its kind may still have its tensors
            return ()
        known[call.op] = ()
        try:
            (call,) = capture.calls_of([step])
            ones = [tf.ones_like(tensor) for tensor in call.outputs]
            leaving = internals.run_gradient_rule(call.op, call.attrs, call.inputs, call.outputs, ones)
        except Exception:  # a missing rule would raise, which is no silent cut
            return ()
        listed = leaving if isinstance(leaving, list | tuple) else [leaving]
        known[call.op] = tuple(slot for slot, gradient in enumerate(listed) if gradient is None)
    return known[call.op]
