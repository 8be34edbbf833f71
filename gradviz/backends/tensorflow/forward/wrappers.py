"""Python functions that TensorFlow treats as one op: custom_gradient, recompute_grad, py_function, numpy_function."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from gradviz.backends.tensorflow import internals
from gradviz.backends.tensorflow.backward.observer import Observer
from gradviz.backends.tensorflow.forward.capture import FRAMEWORK, Capture, Enclosure
from gradviz.backends.tensorflow.holds import existing
from gradviz.backends.tensorflow.log_types import (
    Call,
    TfStep,
    TfTensor,
    TfValue,
)
from gradviz.backends.tensorflow.measure import carries_gradient
from gradviz.backends.tensorflow.vocabulary import kind_of
from gradviz.record.cpython.patches import Patches
from gradviz.trace.roles import LEAVES, Role
from gradviz.trace.source import short_place
from gradviz.trace.stats import Index

_TENSOR = object()  # marks where an argument was a tensor
_RECOMPUTE_GRAD = "recompute_grad"
_RECOMPUTE = "recompute_grad.<locals>.inner"  # the function that TensorFlow hands to custom_gradient


class Wrappers:
    def __init__(self, capture: Capture, observer: Observer) -> None:
        self._capture = capture
        self._observer = observer
        self._newest_rule: TfStep | None = None

    def install(self, patches: Patches) -> None:
        patches.wrap(*internals.RECORD_OPERATION, self._record_operation)
        patches.wrap(*internals.CUSTOM_GRADIENT, self._custom_gradient)
        patches.wrap(*internals.NUMPY_FUNCTION, self._numpy_function)
        patches.wrap(*internals.PY_FUNCTION, self._py_function)

    def _record_operation(
        self, original: Any, op: str, outputs: Any, inputs: Any, backward_function: Any, forward_function: Any = None
    ) -> None:
        if self._capture.sees_ops:
            self._newest_rule = self._add_rule(Call(op, list(inputs), None, list(outputs), backward_function))
            backward_function = self._observer.watched(self._newest_rule, backward_function)
        original(op, outputs, inputs, backward_function, forward_function)

    def _add_rule(self, call: Call) -> TfStep:
        """Add a step that takes over existing tensors. Their former values become last inputs, without a gradient."""
        capture = self._capture
        stack = capture.here()
        values = [capture.value_of(tensor, stack) for tensor in call.inputs]
        former = [value for tensor in call.outputs if (value := capture.values.get(internals.tensor_id(tensor)))]
        step = capture.add(call.op, Role.MOVE if call.op == "_copy" else Role.CUSTOM, values + former, stack)
        step.call = call
        for value in former:
            value.step.rule = step
        capture.produce(step, call.outputs)
        return step

    def _custom_gradient(self, original: Any, function: Any, args: Any, kwargs: Any) -> Any:
        capture = self._capture
        if not capture.is_recording:
            return original(function, args, kwargs)
        if getattr(function, "__qualname__", "") == _RECOMPUTE:
            return self._recomputed(inspect.getclosurevars(function).nonlocals["f"], args, kwargs)
        start = len(capture.log.steps)
        result = original(function, args, kwargs)
        rule = self._newest_rule
        assert rule is not None and rule.call is not None
        rule.label = "custom_gradient"
        given = set(rule.inputs[: len(rule.call.inputs)])
        for step in capture.log.steps[start : rule.position]:
            if step.rule is None and step.role not in LEAVES and given.isdisjoint(step.outputs):
                step.rule = rule
        caller = _Caller(function, args, kwargs)
        rule.call.forward = caller.forward
        if (
            caller.is_plain
            and _has_no_composite(result)
            and _depends_only_on(given, capture.log.steps[start : rule.position])
        ):
            rule.call.backward_at = caller.backward
        return result

    def _recomputed(self, function: Any, args: Any, kwargs: Any) -> Any:
        """Run a recomputed function on the tape, which gives the same gradient and shows each op's share of it."""
        capture = self._capture
        start = len(capture.log.steps)
        result, handed, enclosure = self._enclosed(_RECOMPUTE_GRAD, function, args, kwargs)
        steps = capture.log.steps[start:]
        # Keras's random ops are stateless, and move a seed variable instead.
        moves_seed = any(step.role is Role.READ and step.outputs[0].live.dtype.is_integer for step in steps)
        redrawn = [s for s in steps if s.role is Role.RANDOM and (moves_seed or kind_of(s.op).has_seed)]
        capture.redrawn += redrawn[:1]
        if redrawn:
            source = capture.here().source
            capture.run.note_unchecked(
                f"recompute_grad{f' at {short_place(source)}' if source else ''} holds random ops. The gradients shown "
                "use the forward draws; TensorFlow draws again when it recomputes, and that was not checked."
            )
        reads = {step.inputs[0].holder: step for step in steps if step.role is Role.READ}
        handed += [existing(step.outputs[0].live) for step in reads.values() if step.outputs]
        del enclosure  # which has held the reads until here
        return self._with_fillers("RecomputeGrad", result, handed, internals.shape_of)

    def _py_function(self, original: Any, func: Any, inp: Any, Tout: Any, **options: Any) -> Any:
        is_list = isinstance(Tout, list | tuple)
        dtypes = list(Tout) if is_list else [Tout]
        is_plain = not any(isinstance(dtype, tf.TypeSpec) for dtype in dtypes)
        if not (self._capture.sees_ops and options.get("use_eager_py_func") and is_plain and callable(func)):
            return original(func, inp, Tout, **options)
        start = len(self._capture.log.steps)
        args = [
            x
            if isinstance(x, tf.__internal__.CompositeTensor) and not hasattr(x, "handle")
            else tf.convert_to_tensor(x)
            for x in inp
        ]

        def call(*tensors: Any) -> list[Any]:
            result = func(*tensors)
            listed = result if isinstance(result, list | tuple) else [result]
            return [tf.convert_to_tensor(x, dtype) for x, dtype in zip(listed, dtypes, strict=False)]

        results, handed, _ = self._enclosed("py_function", call, args, {})
        reached = self._reached(results, start)
        cut_off = [tensor for tensor in handed if self._capture.values[internals.tensor_id(tensor)] not in reached]
        results = self._with_fillers("EagerPyFunc", results, cut_off, lambda tensor: ())
        return results if is_list else results[0]

    def _enclosed(self, name: str, function: Any, args: Any, kwargs: Any) -> tuple[Any, Any, Enclosure]:
        """Call the function so that gradients reach only its positional tensors. Returns those and its enclosure."""
        capture = self._capture
        start = len(capture.log.steps)
        args = tf.nest.map_structure(lambda x: tf.identity(x) if tf.is_tensor(x) else x, tuple(args))
        handed = [x for x in tf.nest.flatten(args, expand_composites=True) if _is_float_tensor(x)]
        checkpoint = capture.enclosure.checkpoint if capture.enclosure else None
        if name == _RECOMPUTE_GRAD and checkpoint is None:
            checkpoint = capture.checkpoint_from(len(capture.log.steps))
        enclosure = Enclosure(name, start, name == _RECOMPUTE_GRAD, checkpoint)
        with capture.setting(enclosure=enclosure):
            return function(*args, **kwargs), handed, enclosure

    def _reached(self, tensors: Sequence[TfTensor], start: int) -> set[TfValue]:
        """Find the values since `start` that a gradient from these tensors can get to."""
        capture = self._capture
        reached = {capture.value_of(tensor, capture.here()) for tensor in tensors}
        for step in reversed(capture.log.steps[start:]):
            if step.role not in (Role.STOP, Role.SHAPE) and any(
                value in reached and carries_gradient(value.live) for value in step.outputs
            ):
                reached.update(step.inputs)
        return reached

    def _with_fillers(self, op: str, result: Any, filled: Sequence[TfTensor], shape_of: Callable[[Any], Index]) -> Any:
        """Pass the result through a step that gives zeros to the `filled` tensors.

        TensorFlow's wrappers give zeros, not None, to inputs that their result does not depend on.
        """
        capture = self._capture
        flat = tf.nest.flatten(result, expand_composites=True)
        slots = [slot for slot, tensor in enumerate(flat) if _is_float_tensor(tensor)]
        inner = [flat[slot] for slot in slots]
        stack = capture.here()
        step = capture.add(op, Role.MOVE, [capture.value_of(tensor, stack) for tensor in inner], stack)
        outputs = [internals.untaped_copy(tensor) for tensor in inner]
        forms = [(shape_of(tensor), tensor.dtype) for tensor in filled]

        def backward(*arriving: Any) -> list[Any]:
            return [*arriving, *(tf.zeros(shape, dtype) for shape, dtype in forms)]

        step.call = Call(op, [*inner, *filled], None, outputs, backward)
        capture.produce(step, outputs)
        internals.plain_record_operation(op, outputs, step.call.inputs, self._observer.watched(step, backward))
        for slot, tensor in zip(slots, outputs, strict=True):
            flat[slot] = tensor
        return tf.nest.pack_sequence_as(result, flat, expand_composites=True)

    def _numpy_function(self, original: Any, func: Any, inp: Any, *args: Any, **kwargs: Any) -> Any:
        capture = self._capture
        if not capture.sees_ops:
            return original(func, inp, *args, **kwargs)
        stack = capture.here()
        inp = [tf.convert_to_tensor(x) if tf.is_tensor(x) else x for x in inp]
        inputs = [capture.value_of(x, stack) for x in inp if type(x) is internals.EagerTensor]
        with capture.setting(is_recording=False), capture.run.journaled(FRAMEWORK, "PyFunc", stack):
            result = original(func, inp, *args, **kwargs)
        step = capture.add("PyFunc", Role.HOST_CALL, inputs, stack)
        step.label = "numpy_function"
        capture.produce(step, [tensor for tensor in tf.nest.flatten(result) if tensor is not None])
        return result


def _is_float_tensor(value: Any) -> bool:
    return type(value) is internals.EagerTensor and carries_gradient(value)


def _has_no_composite(structure: Any) -> bool:
    return not any(isinstance(leaf, tf.__internal__.CompositeTensor) for leaf in tf.nest.flatten(structure))


def _depends_only_on(given: set[TfValue], steps: Sequence[TfStep]) -> bool:
    """Say whether a function's steps used no variable, no draw, no NumPy and no derived tensor but the given."""
    inside = set(steps)
    outer = (value for step in steps for value in step.inputs if value.step not in inside and value not in given)
    uses_host = any(step.role in (Role.EXIT, Role.HOST_CALL) or isinstance(step.origin, np.ndarray) for step in steps)
    has_state = any(
        step.role in (Role.RANDOM, Role.CUSTOM) or (step.inputs and kind_of(step.op).is_stateful) for step in steps
    )
    return not (uses_host or has_state or any(value.derived for value in outer))


class _Caller:
    """Calls a custom gradient's function with flat tensors in place of its tensor arguments, none of which it holds."""

    def __init__(self, function: Any, args: Any, kwargs: Any) -> None:
        self.is_plain = _has_no_composite(args)
        self._function = function
        self._args = tf.nest.map_structure(lambda x: _TENSOR if tf.is_tensor(x) else x, args)
        self._kwargs = kwargs

    def forward(self, tensors: Sequence[TfTensor]) -> list[Any]:
        return [tf.convert_to_tensor(x) for x in tf.nest.flatten(self._call(tensors)[0])]

    def backward(self, tensors: Sequence[TfTensor], *arriving: TfTensor) -> list[Any]:
        return list(tf.nest.flatten(self._call(tensors)[1](*arriving)))

    def _call(self, tensors: Sequence[TfTensor]) -> Any:
        flat = [new if old is _TENSOR else old for old, new in zip(tf.nest.flatten(self._args), tensors, strict=False)]
        return self._function(*tf.nest.pack_sequence_as(self._args, flat), **self._kwargs)
