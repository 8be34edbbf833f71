"""Opening compiled code: a tf.function runs as Python, and a bare graph runs through the interpreter."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tensorflow as tf

from gradviz.backends.tensorflow import internals
from gradviz.backends.tensorflow.forward.capture import Capture
from gradviz.backends.tensorflow.forward.layers import is_model
from gradviz.backends.tensorflow.forward.trainable import TrainableFlags
from gradviz.backends.tensorflow.graphs.interpreter import Interpreter, all_ops, can_open
from gradviz.backends.tensorflow.log_types import (
    TfHolder,
    TfPass,
    TfTensor,
)
from gradviz.backends.tensorflow.measure import carries_gradient, distances
from gradviz.backends.tensorflow.state import Moment, Variables, read
from gradviz.backends.tensorflow.vocabulary import kind_of
from gradviz.errors import UsageError
from gradviz.record.cpython.imports import FRONT_ENDS
from gradviz.record.cpython.patches import Patches
from gradviz.record.rehearsal.state import HostRandomness
from gradviz.trace.source import Stack


@dataclass(slots=True)
class CompiledCall:
    """The first call of an outermost tf.function, as it ran op by op."""

    function: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    stack: Stack
    start: int
    before: Moment
    randomness: HostRandomness
    end: int = 0
    moves: dict[TfHolder, float] = field(default_factory=dict)  # how far it moved each weight that it trained
    passes: list[TfPass] = field(default_factory=list)
    result: Any = None
    error: Exception | None = None
    writes_files: bool = False
    flags: TrainableFlags = field(default_factory=lambda: TrainableFlags(()))
    still_trained: set[TfHolder] = field(default_factory=set)  # frozen before a later call, which reuses the trace
    train_functions: list[tuple[Any, Any]] = field(default_factory=list)  # each model's, after that model

    def moves_of(self, holders: Sequence[TfHolder], variables: Variables) -> dict[TfHolder, float]:
        """Measure how far each variable is now from its value before the call. One that was not written is left out."""
        at_start = variables.saved | self.before
        keys = {holder: internals.tensor_id(holder.live.handle) for holder in holders}
        pairs = {holder: (at_start[key][1], read(holder.live)) for holder, key in keys.items() if key in at_start}
        return {holder: each or 0.0 for holder, each in zip(pairs, distances(list(pairs.values())), strict=True)}

    @property
    def is_replaced(self) -> bool:
        """Whether it is the step of a model that was compiled again. A new trace would use the new optimizer."""
        return _is_of_keras(self.function) and any(m.train_function is not f for m, f in self.train_functions)

    @property
    def name(self) -> str:
        name = getattr(self.function.python_function, "__name__", "function")
        return "Keras's compiled step" if _is_of_keras(self.function) else f"`{name}`"


def _module_of(function: Any) -> str:
    return getattr(inspect.unwrap(function.python_function), "__module__", None) or ""


def _is_of_keras(function: Any) -> bool:
    return _module_of(function).partition(".")[0] in FRONT_ENDS


def only_works_as_graph(function: Any) -> bool:
    """Say whether it is one of TensorFlow's own functions, such as pfor's or a SavedModel's.

    Its wrapper around a replica's training step is the exception: that runs as Python too.
    """
    module = _module_of(function)
    is_tensorflows = module.startswith("tensorflow.") and not module.endswith(".mirrored_run")
    return is_tensorflows or internals.is_restored(function)


class Functions:
    def __init__(self, capture: Capture, layers: Mapping[int, Any]) -> None:
        self._capture = capture
        self._layers = layers  # those called so far
        self.calls: dict[int, CompiledCall] = {}  # by the function's id
        self._keeps_closed = False

    def install(self, patches: Patches) -> None:
        patches.wrap(*internals.CALL_FUNCTION, self._call_function)
        patches.wrap(*internals.CALL_GRAPH, self._call_graph)
        patches.wrap(*internals.AUTOGRAPH_CALL, self._call_unconverted)
        patches.wrap(*internals.WHILE_LOOP, self._while_loop)

    def _while_loop(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        """Stop the results of an opened loop with `back_prop=False`, as a graph does. Eager code ignores the flag."""
        results = original(*args, **kwargs)
        if kwargs.get("back_prop", True) or not (self._capture.opened_functions and self._capture.sees_ops):
            return results
        return tf.nest.map_structure(_stopped, results)

    def _call_unconverted(
        self, original: Any, function: Any, args: Any, kwargs: Any, *rest: Any, **options: Any
    ) -> Any:
        """Skip AutoGraph, which map_fn and tf_keras apply even in eager mode, where it only hides the user's lines."""
        if self._capture.sees_ops and not rest:
            return internals.bound_to_its_object(function)(*args, **(kwargs or {}))
        return original(function, args, kwargs, *rest, **options)

    def _call_function(self, original: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        capture = self._capture
        if not capture.sees_ops:
            return original(function, *args, **kwargs)
        if only_works_as_graph(function):
            # A first call reaches its graph by other lines than a later one, and ids must not depend on that.
            with capture.setting(stack=capture.here()):
                return original(function, *args, **kwargs)
        if self._needs_xla(function, args, kwargs):
            self._keeps_closed = True
            try:
                return original(function, *args, **kwargs)
            finally:
                self._keeps_closed = False
        if capture.opened_functions or capture.during is not None:
            return self._open(function, args, kwargs)
        if id(function) in self.calls:
            return self._open_again(self.calls[id(function)], args, kwargs)
        passes_before = len(capture.log.passes)
        held_writes_before = capture.held_writes
        start = len(capture.log.steps)
        call = CompiledCall(
            function, args, kwargs, self._place_of(function), start, capture.variables.now(), HostRandomness()
        )
        try:
            call.result = self._open(function, args, kwargs)
        except Exception as error:
            call.error = error
            self._end(call, passes_before, held_writes_before)
            raise
        self._end(call, passes_before, held_writes_before)
        return call.result

    def _open_again(self, first: CompiledCall, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run a later call, and note the weights that it leaves out as frozen while the first call's trace has them."""
        passes = self._capture.log.passes
        passes_before = len(passes)
        result = self._open(first.function, args, kwargs)
        asked = {holder for record in passes[passes_before:] for holder in record.sources}
        dropped = {holder for record in first.passes if record.applied for holder in record.sources} - asked
        if dropped and _reuses_trace(first, args, kwargs):
            frozen = first.flags.frozen_since()
            first.still_trained |= {holder for holder in dropped if id(holder.live) in frozen}
        return result

    def _needs_xla(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """Say whether a function of Keras fails op by op. A CPU may lack a kernel, as for grouped convolutions."""
        capture = self._capture
        if capture.log.scope is None or not internals.uses_xla(function) or not _is_of_keras(function):
            return False
        try:
            with capture.setting(is_recording=False):
                with tf.GradientTape() as tape:
                    result = function.python_function(*args, **kwargs)
                tape.gradient(result, tape.watched_variables())
        except tf.errors.OpError:
            return True
        return False

    def _place_of(self, function: Any) -> Stack:
        """Find where the user defined the function, or where their code calls it if it is a library's."""
        code = getattr(inspect.unwrap(function.python_function), "__code__", None)
        places = [(code.co_filename, code.co_firstlineno, code.co_name)] if code else []
        stack = self._capture.run.stacks.of_lines(places)
        return stack if stack.source is not None else self._capture.here()

    def _end(self, call: CompiledCall, passes_before: int, held_writes_before: int) -> None:
        log = self._capture.log
        call.writes_files = self._capture.held_writes > held_writes_before
        call.end = len(log.steps)
        call.passes = log.passes[passes_before:]
        trained = dict.fromkeys(holder for record in call.passes if record.applied for holder in record.sources)
        call.moves = call.moves_of([holder for holder in trained if holder.is_variable], self._capture.variables)
        call.flags = TrainableFlags(self._layers.values())
        models = filter(is_model, self._layers.values())
        call.train_functions = [(m, m.train_function) for m in models if getattr(m, "train_function", None)]
        self.calls[id(call.function)] = call

    def _open(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run a tf.function as Python. If it only works while it is traced, run its graph op by op."""
        capture = self._capture
        effects_before = self._count_effects()
        try:
            with capture.setting(opened_functions=capture.opened_functions + 1):
                result = function.python_function(*_as_traced(function, args), **_tensors(kwargs))
                return tf.nest.map_structure(_as_returned, result)
        except (AttributeError, TypeError, RuntimeError, NotImplementedError) as error:
            if isinstance(error, UsageError) or self._count_effects() != effects_before:
                raise
            # Some code runs only while it is traced: it asks a tensor for its name, its op or its graph.
            if (graph_function := _traced(function, args, kwargs)) is None:
                raise
        return graph_function(*args, **kwargs)

    def _count_effects(self) -> tuple[int, int, int]:
        """Count the passes, failed ops and written variables. A call that added one must not be run a second time."""
        capture = self._capture
        return len(capture.log.passes), len(capture.log.raised), len(capture.variables.saved)

    def _call_graph(self, original: Any, function: Any, tensor_inputs: Any, captured_inputs: Any) -> Any:
        capture = self._capture
        if not capture.sees_ops:
            return original(function, tensor_inputs, captured_inputs)
        inputs = [*tensor_inputs, *captured_inputs]
        ops = list(all_ops(function.graph))
        closed = next((op for op in ops if not can_open(op)), None)
        if closed is not None or self._keeps_closed:
            which = "that runs only under XLA" if closed is None else f"that holds `{closed.type}`"
            capture.run.note_unchecked(f"A compiled function {which} was not opened: it shows as one op.")
            return self._call_closed(lambda: original(function, tensor_inputs, captured_inputs), function, inputs)
        if any("gradient_tape/" in op.name for op in ops) and any(kind_of(op.type).may_write for op in ops):
            capture.run.note_unchecked(
                "A concrete function differentiates by itself, and its gradients show only as ordinary ops: "
                "check the tf.function that it came from."
            )
        outputs = Interpreter(capture).call(function.graph, inputs)
        return internals.pack_outputs(function, outputs)

    def _call_closed(self, call: Any, function: Any, inputs: list[TfTensor]) -> Any:
        """Run a graph as a whole, and log it as one op with TensorFlow's own derivative."""
        capture = self._capture
        watched = [
            tensor for tensor in inputs if carries_gradient(tensor) or internals.variable_behind(tensor) is not None
        ]
        for variable in function.variables:
            internals.variable_accessed(variable)
            capture.version_of(capture.holder_of(variable), capture.here())
        with capture.setting(is_recording=False), tf.GradientTape(persistent=True) as tape:
            tape.watch([tensor for tensor in watched if carries_gradient(tensor)])
            result = call()
        flat = tf.nest.flatten(result, expand_composites=True)
        inner = [tensor for tensor in flat if tf.is_tensor(tensor) and carries_gradient(tensor)]
        if inner:
            internals.record_seen_operation(
                "PartitionedCall", inner, watched, lambda *arriving: tape.gradient(inner, watched, list(arriving))
            )
        return result


def _reuses_trace(first: CompiledCall, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Say whether a call with these arguments would run the first call's graph. Other ones may get a new trace."""

    def signature(*arguments: Any) -> list[object]:
        leaves = tf.nest.flatten(_tensors(arguments))
        return [(leaf.shape, leaf.dtype) if tf.is_tensor(leaf) else id(leaf) for leaf in leaves]

    if tf.config.functions_run_eagerly():
        return False
    return _is_of_keras(first.function) or signature(args, kwargs) == signature(first.args, first.kwargs)


def _traced(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Trace a copy of the function. Code that keeps a tensor of its first trace needs the user's own trace."""
    own = [function] if function.experimental_get_tracing_count() else []
    for candidate in (internals.clone_function(function), *own):
        with suppress(Exception):
            traced = candidate.get_concrete_function(*args, **kwargs)
            if not any(map(tf.is_symbolic_tensor, traced.captured_inputs)):
                return traced
    return None


def _stopped(value: Any) -> Any:
    if isinstance(value, tf.TensorArray):
        return value.unstack(tf.stop_gradient(value.stack()))
    return tf.stop_gradient(value) if tf.is_tensor(value) else value


def _tensors(arguments: Any) -> Any:
    """Convert NumPy arrays to tensors, as a tf.function does with its arguments."""
    if not any(isinstance(leaf, np.ndarray | np.generic) for leaf in tf.nest.flatten(arguments)):
        return arguments
    return tf.nest.map_structure(lambda x: tf.constant(x) if isinstance(x, np.ndarray | np.generic) else x, arguments)


def _as_traced(function: Any, args: tuple[Any, ...]) -> list[Any]:
    specs = function.input_signature or ()
    converted = [
        tf.convert_to_tensor(arg, spec.dtype) if isinstance(spec, tf.TensorSpec) else _tensors(arg)
        for arg, spec in zip(args, specs, strict=False)
    ]
    return [*converted, *map(_tensors, args[len(converted) :])]


def _as_returned(leaf: Any) -> Any:
    """Convert a number or a variable to a tensor, as a tf.function does with its results."""
    is_convertible = isinstance(leaf, int | float | np.ndarray | np.generic | tf.Variable)
    return tf.convert_to_tensor(leaf) if is_convertible else leaf
