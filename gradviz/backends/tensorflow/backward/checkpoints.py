"""`recompute_grad` in a lean run: its ops go on the tape one by one, but without their tensors."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from gradviz.backends.tensorflow import internals
from gradviz.backends.tensorflow.holds import existing
from gradviz.backends.tensorflow.log_types import Call, TfStep, TfTensor
from gradviz.record.keeping.recall import Recall
from gradviz.trace.roles import Role


class Checkpoint:
    """One block. It holds what its ops cannot give again, and computes the rest when its first derivative runs.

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

    def record(self, step: TfStep, call: Call, watched: Callable[..., Callable[..., Any]]) -> None:
        """Put a step on the active tape. `watched` is `Observer.watched`."""
        skipped = tuple(slot for slot, tensor in enumerate(call.inputs) if not internals.is_followed([tensor]))
        if len(skipped) < len(call.inputs):
            self._deferred.append(step)
            backward = watched(step, partial(self._derivative, step, skipped), skipped)
            internals.plain_record_operation(call.op, call.outputs, call.inputs, backward)

    def _derivative(self, step: TfStep, skipped: tuple[int, ...], *arriving: TfTensor) -> Any:
        if step not in self._calls:
            self._calls = dict(zip(self._deferred, self._calls_of(self._deferred), strict=True))
        call = self._calls.pop(step)
        leaving = internals.run_gradient_rule(call.op, call.attrs, call.inputs, call.outputs, list(arriving), skipped)
        return leaving if isinstance(leaving, list | tuple) else [leaving]
