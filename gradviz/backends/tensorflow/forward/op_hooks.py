"""The forward hooks: every eager op, constant and exit becomes a step of the log."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from gradviz.backends.keras.frames import inside_layer
from gradviz.backends.tensorflow import internals
from gradviz.backends.tensorflow.backward.light_tapes import record_lightly
from gradviz.backends.tensorflow.backward.observer import Observer
from gradviz.backends.tensorflow.forward.capture import LOGITS, NO_TAPES, Capture, Enclosure, Origin, tagged
from gradviz.backends.tensorflow.forward.draws import Repeat
from gradviz.backends.tensorflow.forward.file_ops import FILE_OPS, hold_back
from gradviz.backends.tensorflow.forward.writes import Writes
from gradviz.backends.tensorflow.internals import tensor_id
from gradviz.backends.tensorflow.log_types import (
    Attrs,
    Call,
    TfHolder,
    TfStep,
    TfTensor,
)
from gradviz.backends.tensorflow.measure import bytes_of
from gradviz.backends.tensorflow.state import STATELESS_OPS
from gradviz.backends.tensorflow.vocabulary import BATCH, OpKind, kind_of
from gradviz.record.cpython.patches import Patches
from gradviz.trace.roles import Role
from gradviz.trace.source import Stack
from gradviz.trace.stats import Array

_READ = "ReadVariableOp"
_MOST_SEED_BYTES = 256
_OF_LOGITS = frozenset({"Softmax", "Sigmoid"})
_EAGER = frozenset({internals.EagerTensor})
# Library functions that only pass a call on. They make a poor label for a stop.
_ONLY_FORWARDS = re.compile(r"stop_gradient|handler|wrapper|call|operation|^<")
_EXIT_NAMES = {"numpy": ".numpy()", "__array__": "np.asarray", "__float__": "float()", "__int__": "int()"}


class OpHooks:
    def __init__(self, capture: Capture, observer: Observer) -> None:
        self._capture = capture
        self._observer = observer
        self._writes = Writes(capture)
        self._last: TfStep | None = None

    def install(self, patches: Patches) -> None:
        self._capture.streams.install(patches)
        patches.wrap(*internals.FAST_PATH, self._fast_path)
        patches.wrap(*internals.EXECUTE, self._execute)
        patches.wrap(*internals.RECORD_GRADIENT, self._record_gradient)
        patches.wrap(*internals.TO_TENSOR, self._to_tensor)
        patches.wrap(*internals.CAPTURE_AS_CONSTANT, self._capture_as_constant)
        patches.replace(*internals.TO_ARRAY, __array__)
        for owner, name in internals.TO_HOST:
            patches.wrap(owner, name, self._to_host)
        if not patches.hide_buffer(internals.EagerTensor):
            self._capture.run.note_unchecked(
                "On this Python, tensors that NumPy reads directly (np.asarray) cannot be seen."
            )

    def _fast_path(self, original: Any, *args: Any) -> Any:
        """Refuse TensorFlow's fast path, so that it sends the op to `_execute`.

        The arguments are the context, the op, a name, the inputs, and the attributes' names and values.
        """
        if args[1] == _READ and type(args[3]) is internals.EagerTensor:  # the most frequent op is spared that detour
            return internals.run_seen_op(_READ, 1, [args[3]], internals.read_attributes(args[5]))[0]
        if self._capture.is_recording or kind_of(args[1]).is_stateful:
            raise internals.Fallback("gradviz is recording")
        return original(*args)

    def _execute(
        self, original: Any, op_name: Any, num_outputs: int, inputs: Any, attrs: Attrs, ctx: Any, name: Any = None
    ) -> Any:
        capture = self._capture
        op = op_name if type(op_name) is str else sys.intern(op_name.decode())
        kind = kind_of(op)
        run: Callable[[], Any] = partial(original, op_name, num_outputs, inputs, attrs, ctx, name)
        if not _EAGER.issuperset(map(type, inputs)):
            return run()  # it raises, in TensorFlow's own words
        if kind.has_seed:
            run = capture.streams.draw_of(op, num_outputs, list(inputs), attrs)
        if op in FILE_OPS:
            return hold_back(capture, op, inputs, lambda given: original(op_name, num_outputs, given, attrs, ctx, name))
        if kind.is_plumbing:
            return self._plumbing(op, kind, inputs, run)
        if op == "AssignVariableOp" and self._writes.is_first(inputs[0]):
            return self._writes.initialise(inputs[0], inputs[1], run)
        if kind.may_write and (written := self._variables_among(inputs)):
            return self._writes.write(op, written, inputs, run)
        if not capture.is_recording:
            if op == _READ:  # of an optimizer, say
                capture.ensure_value(internals.variable_behind(inputs[0]))
            if kind.role is Role.RANDOM and capture.draws.in_order:
                return capture.draws.in_order.pop(0)
            return run()
        capture.run.count_op()
        capture.keeper.tidy()
        stack = capture.here(skip=2)  # this hook and its wrapper
        enclosure = capture.enclosure
        if enclosure is not None:
            self._cut_captures(enclosure, inputs, stack)
        step = capture.add(op, kind.role, [capture.value_of(tensor, stack) for tensor in inputs], stack)
        if kind.role is Role.STOP:
            step.label = _library_function(stack)
        if enclosure and not enclosure.passes_variables and any(map(internals.is_handle, inputs)):
            step.tapes = NO_TAPES
            step.label = enclosure.name
        outputs = capture.run_step(step, run, inputs)
        if kind.role is Role.RANDOM:
            repeat = run if op in STATELESS_OPS else _repeat_of(op, num_outputs, inputs, attrs)
            outputs = capture.draws.as_before(step, outputs, repeat)
        step.call = Call(op, list(inputs), attrs, list(outputs or ()))
        capture.produce(step, step.call.outputs)
        if enclosure is not None and enclosure.checkpoint is not None:
            step.call.checkpoint = enclosure.checkpoint.start
            enclosure.checkpoint.keep(step)
        if op in _OF_LOGITS and capture.opened_functions:
            setattr(outputs[0], LOGITS, inputs[0])
        self._last = step
        return outputs

    def _variables_among(self, inputs: Any) -> list[TfHolder]:
        return list(filter(None, map(self._capture.variable_at, filter(internals.is_handle, inputs))))

    def _plumbing(self, op: str, kind: OpKind, inputs: Any, run: Callable[[], Any]) -> Any:
        """Run an op of an input pipeline or a resource. A batch becomes a leaf, and a dataset's inputs are exits."""
        capture = self._capture
        if capture.is_recording and kind.gives_batch:
            capture.run.loops.before_op()
        outputs = run()
        if op == "VarHandleOp":
            self._writes.note_handle(outputs[0])
        elif capture.is_recording and kind.gives_batch:
            stack = capture.here()
            outputs = [self._part_of_batch(tensor, stack) for tensor in outputs]
        elif capture.is_recording and "Dataset" in op:
            for tensor in inputs:
                capture.exit(op, tensor)
        return outputs

    def _part_of_batch(self, tensor: TfTensor, stack: Stack) -> TfTensor:
        """Add a leaf for one tensor of a batch, so that each can have its own name."""
        capture = self._capture
        step = capture.log.add(BATCH, Role.INPUT, [], stack)
        drawn = capture.draws.as_before(step, [tensor])
        capture.produce(step, drawn)
        step.origin = drawn  # it may hold what a dataset took from the graph
        step.outputs[0].derived = capture.has_exits
        return drawn[0]

    def _cut_captures(self, enclosure: Enclosure, inputs: Any, stack: Stack) -> None:
        """Put an unrecorded copy in place of each outer tensor that the enclosed code closed over."""
        capture = self._capture
        for slot, tensor in enumerate(inputs):
            value = capture.values.get(tensor_id(tensor))
            if value and value.derived and value.step.position < enclosure.start and isinstance(inputs, list):
                step = capture.log.add("Capture", Role.MOVE, [value], stack)
                step.label = enclosure.name
                capture.produce(step, [internals.untaped_copy(tensor)])
                inputs[slot] = step.outputs[0].live

    def _record_gradient(self, original: Any, op: str, inputs: Any, attrs: Attrs, outputs: Any) -> None:
        """Put the op that has just run on the tapes, tagged with its step."""
        step, self._last = self._last, None
        if step is None or not outputs or not step.outputs or outputs[0] is not step.outputs[0].live:
            original(op, inputs, attrs, outputs)
        elif step.tapes and not self._record_lightly(step):
            original(op, inputs, tagged(attrs, step), outputs)

    def _record_lightly(self, step: TfStep) -> bool:
        """Try to keep the step's tensors off the tape. A second tape, or forward mode, would have to know them."""
        capture = self._capture
        if not capture.keeper.is_lean or len(step.tapes) != 2 or not step.tapes.isdisjoint(capture.accumulators):
            return False
        assert step.call is not None
        checkpoint = capture.enclosure.checkpoint if capture.enclosure else None
        return record_lightly(step, step.call, checkpoint, capture.values, self._observer.watched)

    def _to_tensor(self, original: Any, value: Any, ctx: Any, dtype: Any = None) -> Any:
        capture = self._capture
        tensor = original(value, ctx, dtype)
        if capture.is_recording and tensor is not value:
            is_data = isinstance(value, np.ndarray) or (capture.has_exits and type(value) not in (int, bool))
            stack = capture.here() if is_data and capture.during is None else None
            capture.origins[tensor_id(tensor)] = Origin(Role.CONSTANT, stack, value)
        return tensor

    def _capture_as_constant(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        """Let a graph copy a small tensor that it closes over. That is no exit: the tensor stays its input."""
        with self._capture.setting(is_recording=False):
            return original(*args, **kwargs)

    def _to_host(self, original: Any, tensor: TfTensor, *args: Any, **kwargs: Any) -> Any:
        capture = self._capture
        if capture.is_recording and capture.during is None:
            capture.exit(_EXIT_NAMES[original.__name__], tensor)
        return original(tensor, *args, **kwargs)


def __array__(tensor: TfTensor, dtype: Any = None, copy: bool | None = None) -> Array:
    """Give NumPy what it would have made of the tensor's buffer, which is hidden during a run."""
    view = np.asarray(internals.view_of(tensor)).view()
    view.flags.writeable = False
    return np.array(view, dtype) if copy else np.asarray(view, dtype)


def _repeat_of(op: str, count: int, inputs: Any, attrs: Attrs) -> Repeat | None:
    """Make the call that repeats a stateless draw, if its inputs are no more than seeds, shapes and bounds."""
    is_light = not kind_of(op).is_stateful and sum(map(bytes_of, inputs)) <= _MOST_SEED_BYTES
    return partial(internals.run_op, op, count, list(inputs), attrs) if is_light else None


def _library_function(stack: Stack) -> str:
    """Name the library function that holds a stop. Empty if the user wrote the stop."""
    names = (
        frame._function
        for frame in inside_layer(stack.library_frames)
        if "python/util/" not in frame.file.replace("\\", "/")
    )
    return next((name for name in names if not _ONLY_FORWARDS.search(name)), "")
