"""Writes to variables: updates, assignments that cut a gradient, and the first value of a new one."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from gradviz.backends.tensorflow import internals, state
from gradviz.backends.tensorflow.forward.capture import Capture
from gradviz.backends.tensorflow.internals import tensor_id
from gradviz.backends.tensorflow.log_types import (
    TfHolder,
    TfTensor,
)
from gradviz.trace.roles import Role


class Writes:
    def __init__(self, capture: Capture) -> None:
        self._capture = capture
        self._created: dict[int, bool] = {}  # the handles that the run made, and whether they still lack a value

    def note_handle(self, handle: TfTensor) -> None:
        self._created[tensor_id(handle)] = True

    def is_first(self, handle: TfTensor) -> bool:
        return self._created.get(tensor_id(handle), False)

    def initialise(self, handle: TfTensor, tensor: TfTensor, run: Callable[[], Any]) -> Any:
        """Log a new variable's first value. The variable is still being constructed, so it cannot be asked anything."""
        capture = self._capture
        key = tensor_id(handle)
        self._created[key] = False
        variable = internals.variable_behind(handle)
        if capture.is_recording and variable is not None:
            holder = capture.add_holder(key, variable, is_variable=True)
            stack = capture.here()
            capture.written_at[holder] = stack
            if self._is_derived([tensor]):
                step = capture.add("AssignVariableOp", Role.ASSIGN, [capture.value_of(tensor, stack)], stack)
                step.label = "tf.Variable"
                capture.new_version(holder, step, tensor, derived=True)
        return run()

    def write(self, op: str, holders: list[TfHolder], inputs: Any, run: Callable[[], Any]) -> Any:
        """Run an op that writes variables. Writing a source is an update, and storing a derived value is a cut."""
        capture = self._capture
        holder = holders[0]
        replaces = op == "AssignVariableOp"
        for each in holders:
            capture.before_write(each)
        data = [tensor for tensor in inputs if tensor.dtype != tf.resource]
        stack = capture.here() if capture.is_recording else None
        step = None
        if stack is not None and not holder.is_source:
            capture.run.count_op()
            current = None if replaces else capture.current.get(holder)
            if self._is_derived(data) or (current is not None and current.step.role is Role.ASSIGN):
                old = [] if replaces else [capture.version_of(holder, stack)]
                step = capture.add(op, Role.ASSIGN, [capture.value_of(tensor, stack) for tensor in data] + old, stack)
                step.label = "assign"
        outputs = capture.run_step(step, run, inputs) if step else run()
        for each in holders:
            capture.current.pop(each, None)
        if stack is not None:
            capture.written_at[holder] = stack
        if step is not None:
            capture.new_version(holder, step, state.read(holder.live), derived=True)
        elif stack is not None and holder.is_source:
            capture.note_update([holder], data, stack)
        # Loading weights into a model that the checked code has just built is set-up, and it stays.
        is_set_up = replaces and capture.log.scope is None and len(capture.tapes) == 1 and not capture.log.passes
        if is_set_up and tensor_id(holder.live.handle) in self._created:
            capture.variables.accept(holder.live)
        return outputs

    def _is_derived(self, tensors: list[TfTensor]) -> bool:
        """Say whether any of them depends on a variable, or may do so by way of NumPy."""
        capture = self._capture
        keys = [tensor_id(tensor) for tensor in tensors]
        from_host = (capture.has_exits and (origin := capture.origins.get(key)) and origin.stack for key in keys)
        return any((value := capture.values.get(key)) and value.derived for key in keys) or any(from_host)
