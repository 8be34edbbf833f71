"""Putting an op of a lean run on a tape without its tensors, which a tape would hold until the backward pass.

That suits the ops inside `recompute_grad`, and linear ops, of which a compiled graph too keeps only the shapes.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from gradviz.backends.tensorflow import devices, internals
from gradviz.backends.tensorflow.holds import existing
from gradviz.backends.tensorflow.log_types import Call, TfStep, TfTensor, TfValue
from gradviz.backends.tensorflow.measure import bytes_of
from gradviz.record.keeping import keeper
from gradviz.record.keeping.recall import Recall
from gradviz.trace.roles import Role

# Their derivatives do not depend on the elements of their operands.
_LINEAR = frozenset({Role.ADD, Role.SUBTRACT, Role.SUM, Role.MEAN, Role.MOVE, Role.CAST})


class Checkpoint:
    """One block of `recompute_grad`. It holds what no op can give again, and computes the rest for its derivatives.

    Only the tape refers to it, so it goes with the block's last derivative.
    """

    def __init__(self, start: int, recall: Recall, calls_of: Callable[[list[TfStep]], list[Call]]) -> None:
        self.start = start  # in the log
        self._recall = recall
        self._calls_of = calls_of
        self._kept: list[TfTensor] = []
        self._deferred: list[TfStep] = []
        self._calls: dict[TfStep, Call] = {}

    def keep(self, step: TfStep) -> None:
        """Hold those of a step's tensors that came from outside, or that no op can give again. A read costs nothing."""
        for value in (*step.inputs, *step.outputs):
            if value.step.position < self.start or value.step.role is Role.READ or self._recall.is_anchor(value):
                self._kept.append(existing(value.live))

    def defer(self, step: TfStep) -> Callable[[], Call]:
        """Make the function that gives a step's call again."""
        self._deferred.append(step)
        return partial(self._call_of, step)

    def _call_of(self, step: TfStep) -> Call:
        if step not in self._calls:
            self._calls = dict(zip(self._deferred, self._calls_of(self._deferred), strict=True))
        return self._calls.pop(step)


def record_lightly(
    step: TfStep, call: Call, checkpoint: Checkpoint | None, values: dict[int, TfValue], watched: Callable[..., Any]
) -> bool:
    """Put a step on the active tape without its tensors, and say whether that could be done.

    `values` are the log's, by the id of a tensor, and `watched` is `Observer.watched`.
    """
    is_linear = step.role in _LINEAR and max(map(bytes_of, call.inputs), default=0) > keeper.SMALL
    if not (is_linear or checkpoint) or step.role is Role.STOP or any(map(internals.is_handle, call.inputs)):
        return False
    skipped = tuple(slot for slot, tensor in enumerate(call.inputs) if not internals.is_followed([tensor]))
    if len(skipped) < len(call.inputs):
        call_again = checkpoint.defer(step) if checkpoint and not is_linear else _by_shapes(step, call, values)
        backward = watched(step, partial(_derivative, call_again, skipped), skipped)
        internals.plain_record_operation(call.op, call.outputs, call.inputs, backward)
    return True


def _by_shapes(step: TfStep, call: Call, values: dict[int, TfValue]) -> Callable[[], Call]:
    """Make the function that gives a linear op's call with blanks for its floats. The log takes each for its value."""
    op, attrs, count = call.op, call.attrs, len(call.inputs)
    pairs = zip((*call.inputs, *call.outputs), (*step.inputs, *step.outputs), strict=True)

    def blank(value: TfValue, *form: Any) -> TfTensor:
        tensor = devices.blank(*form)
        values[internals.tensor_id(tensor)] = value
        return tensor

    entries = [
        partial(blank, value, internals.shape_of(tensor), tensor.dtype, tensor.device)
        if tensor.dtype.is_floating
        else tensor
        for tensor, value in pairs
    ]

    def call_again() -> Call:
        tensors = [each() if type(each) is partial else each for each in entries]
        return Call(op, tensors[:count], attrs, tensors[count:])

    return call_again


def _derivative(call_again: Callable[[], Call], skipped: tuple[int, ...], *arriving: TfTensor) -> Any:
    with internals.eager_mode():  # a Jacobian runs derivatives while it traces a graph
        call = call_again()
    leaving = internals.run_gradient_rule(call.op, call.attrs, call.inputs, call.outputs, list(arriving), skipped)
    return leaving if isinstance(leaving, list | tuple) else [leaving]
