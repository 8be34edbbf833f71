"""What Paddle's backend tells the core about a run in dynamic mode that has ended."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import numpy as np

from gradviz.backends.paddle import errors, internals
from gradviz.backends.paddle.backward.passes import DynamicDifferentiator
from gradviz.backends.paddle.backward.replay import pull_through
from gradviz.backends.paddle.forward.hooks import Hooks
from gradviz.backends.paddle.log_types import LiveHolder, LivePass, LiveStep, LiveValue
from gradviz.backends.paddle.measure import is_tensor, on_host, size_of
from gradviz.backends.paddle.parameters import PaddleNaming, wrt_leaves
from gradviz.backends.paddle.probes import verify_ops
from gradviz.backends.paddle.reader import PaddleAnswers
from gradviz.record.backend import Recorder
from gradviz.record.eager.failures import blame_earlier_pass, blame_edit
from gradviz.record.eager.values import hold_if_met, returned_value
from gradviz.record.edits import Edits
from gradviz.record.movement import Gauge
from gradviz.record.passes import exit_behind, pick_loss
from gradviz.record.request import read_after_run
from gradviz.record.run import Run
from gradviz.trace.model import Failure, FailureKind, Trace
from gradviz.trace.roles import Role
from gradviz.trace.source import Stack


class DynamicAnswers(PaddleAnswers):
    def __init__(
        self, hooks: Hooks, result: object, error: BaseException | None, make_recorder: Callable[..., Recorder]
    ) -> None:
        super().__init__(hooks.capture.run, hooks.capture.log, result, error, hooks.capture.keeper)
        self._hooks = hooks
        self._values = hooks.capture.values
        self._make_recorder = make_recorder
        self._guessed_lines: dict[LiveStep, Stack] = {}
        self.log.scope = None
        with self.reading():
            namespaces = [self.run.target.names(), *(record.names for record in self.log.passes if record.names)]
            self._naming = PaddleNaming(self._values, hooks.layers, hooks.updates, namespaces)
            self._returned = self._value_of_loss(pick_loss(result))
            self._wrt = read_after_run(self.run.options.wrt, wrt_leaves, error is None)

    def reading(self) -> AbstractContextManager[object]:
        return internals.dynamic_mode()

    def loss_to_differentiate(self) -> LiveValue | None:
        returned = self._returned
        updates = self._hooks.updates
        if self._wrt:
            asked = [leaf for _, leaf, _ in self._wrt]
        else:  # reading an input's `.grad` asks for its gradient, as naming it does
            inputs = (
                value.live.original() for step in self.log.steps if step.role is Role.INPUT for value in step.outputs
            )
            asked = [tensor for tensor in inputs if id(tensor) in updates.inspected]
        for tensor in asked:
            hold_if_met(self._values, tensor)
        self._naming.sort_plain_tensors()
        if returned is not None and updates.leaves_loss(returned, self._wrt, size_of, lambda p: not p.stop_gradient):
            return returned
        return None

    def passes_to_report(self, own: LivePass | None) -> list[LivePass]:
        self._hooks.updates.mark_applied()
        return super().passes_to_report(own)

    def name_parameters(self, records: Sequence[LivePass]) -> Sequence[LiveHolder]:
        self._naming.choose(self._wrt, records)
        self._naming.place_parameters(self.run.stacks)
        self._naming.note_idle_flags(self.run.stacks)
        return self.log.holders

    def label_leaves(self, records: Sequence[LivePass]) -> None:
        self._naming.label_leaves()
        self._guessed_lines = self._naming.guess_flag_lines(self.run.stacks)
        if records:
            self._naming.link_earlier(self.run.stacks, lambda value: value.live.is_float)

    def reads_gradients(self) -> bool:
        return bool(self._hooks.updates.inspected) or any(step.role is Role.CUSTOM for step in self.log.steps)

    def release_graph(self, records: Sequence[LivePass]) -> None:
        with self.reading():
            for record in records:
                if not record.by_user and not self._hooks.edits.toggles:
                    self._hooks.pass_hooks.run_own(record)
            self._hooks.let_go()
        self.result = None  # like the names, it may hold activations and their graph
        for record in self.log.passes:
            record.names = {}

    def complete_nodes(self, trace: Trace, steps: Sequence[LiveStep], records: Sequence[LivePass]) -> None:
        """Also put in the lines that were guessed from a name. They are only shown, so the log never has them."""
        super().complete_nodes(trace, steps, records)
        for step, node in zip(steps, trace.nodes, strict=True):
            node.stack = self._guessed_lines.get(step, node.stack)

    def differentiator(self, edits: Edits, as_run: bool) -> DynamicDifferentiator:
        return DynamicDifferentiator(self._hooks, edits, as_run, self.explained)

    def gauge(self) -> Gauge:
        return Gauge(lambda value: value.live.array, lambda holder: on_host(holder.live))

    def explained(self, failure: Failure) -> Failure:
        failure = errors.without_noise(failure)
        victim = None if failure.node is None else self.steps[failure.node]
        if failure.kind is FailureKind.FREED:
            return blame_earlier_pass(failure, victim, self.log)
        if failure.kind is FailureKind.BACKWARD and victim is not None and victim.op == "rnn":
            is_test = victim.call is not None and victim.call.args[-1] is True
            return replace(failure, advice=errors.TRAINING_MODE) if is_test else failure
        if failure.kind is not FailureKind.OVERWRITTEN:
            return errors.with_advice(failure)
        if victim is None or victim not in self._hooks.pass_hooks.overwritten:
            return replace(failure, kind=FailureKind.BACKWARD, advice=errors.OUT_OF_PLACE)
        saved, edit = self._hooks.pass_hooks.overwritten[victim]
        return blame_edit(failure, victim, saved, edit, errors.OUT_OF_PLACE)

    def verify(self, trace: Trace, steps: Sequence[LiveStep]) -> None:
        verify_ops(steps, trace, self.run)

    def compare_compiled(self, trace: Trace, records: Sequence[LivePass]) -> None:
        with self.reading():
            self._hooks.compiled.compare(trace)
        for call in self._hooks.compiled.calls.values():
            call.arguments = None

    def pull(self, step: LiveStep, slots: Sequence[int], arriving: Sequence[Any]) -> Sequence[Any]:
        return pull_through(step, slots, arriving)

    def has_compiled_calls(self) -> bool:
        return bool(self._hooks.compiled.calls)

    def rerecorder(self, edits: Edits) -> Callable[[Run], Recorder] | None:
        return lambda run: self._make_recorder(run, edits, self._hooks)

    def close(self) -> None:
        super().close()
        self._hooks.free()
        del self._naming, self._wrt

    def _value_of_loss(self, loss: Any) -> LiveValue | None:
        if is_tensor(loss):
            return returned_value(self._values, loss)
        left = exit_behind(loss, self.log)
        return None if left is None else self._hooks.capture.number(np.asarray(loss), left)
