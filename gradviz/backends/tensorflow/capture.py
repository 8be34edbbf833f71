"""The forward hooks: every eager op, variable, constant and exit becomes a step of the log."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
import tensorflow as tf

from gradviz.backends.log import Holder, Log, PassRecord, Raised, Step, UpdateRecord, Value
from gradviz.backends.patches import Patches
from gradviz.backends.tensorflow import internals, state
from gradviz.backends.tensorflow.errors import classify_forward
from gradviz.backends.tensorflow.internals import tensor_id
from gradviz.backends.tensorflow.measure import Call, carries_gradient
from gradviz.backends.tensorflow.vocabulary import OpKind, kind_of
from gradviz.trace.roles import Role
from gradviz.trace.source import Stack
from gradviz.trace.stats import Array

if TYPE_CHECKING:
    from gradviz.backends.run import Run

FRAMEWORK = "TensorFlow"
OWN_TAPE = 0  # the one that gradviz pretends is around the whole run
TAG = "_gradviz_step"  # the attribute through which a derivative finds its step
_NO_TAPES: frozenset[int] = frozenset()
_ONLY_FORWARDS = re.compile(r"stop_gradient|handler|wrapper|call|operation|_run_through_graph|^<")
_EXIT_NAMES = {"numpy": ".numpy()", "__array__": "np.asarray", "__float__": "float()", "__int__": "int()"}


@dataclass(frozen=True, slots=True)
class Origin:
    """Where a tensor came from that no recorded op made."""

    role: Role
    stack: Stack | None = None
    source: object = None


@dataclass(frozen=True, slots=True)
class Enclosure:
    """A wrapper, such as py_function, through which gradients reach only what it was handed."""

    name: str
    start: int
    passes_variables: bool


@dataclass(slots=True)
class Draws:
    """What random ops and input pipelines gave in an earlier run, by step."""

    outputs: dict[tuple[str, int, int], list[Any]] = field(default_factory=dict)
    in_order: list[list[Any]] = field(default_factory=list)  # for code that runs again unrecorded


class Capture:
    def __init__(self, run: Run, streams: state.Streams, draws: Draws) -> None:
        self.run = run
        self.log = Log(run.stacks)
        self.variables = state.Variables()
        self.streams = streams
        self.draws = draws
        self.tapes = frozenset({OWN_TAPE})
        self.is_recording = True
        self.during: PassRecord | None = None
        self.derivative_of: Step | None = None
        self.stack: Stack | None = None  # stands in for the Python stack while a graph or a derivative runs
        self.enclosure: Enclosure | None = None
        self.opened_functions = 0  # how many tf.functions are running op by op
        self.redrawn: list[Step] = []  # random ops that a derivative would run again with other draws
        self.values: dict[int, Value] = {}  # by tensor id
        self.holders: dict[int, Holder] = {}  # by the id of the handle, or of the tensor
        self.origins: dict[int, Origin] = {}
        self._current: dict[Holder, Value] = {}
        self._written_at: dict[Holder, Stack] = {}
        self._born: dict[int, bool] = {}  # the handles that the run made, and whether they still lack a value
        self._last: Step | None = None
        self.has_exits = False

    def install(self, patches: Patches) -> None:
        self.streams.install(patches)
        patches.wrap(*internals.FAST_PATH, self._fast_path)
        patches.wrap(*internals.EXECUTE, self._execute)
        patches.wrap(*internals.RECORD_GRADIENT, self._record_gradient)
        patches.wrap(*internals.TO_TENSOR, self._to_tensor)
        patches.replace(*internals.TO_ARRAY, __array__)
        for owner, name in internals.TO_HOST:
            patches.wrap(owner, name, self._to_host)
        if not patches.hide_buffer(internals.EagerTensor):
            self.run.note_unchecked("On this Python, tensors that NumPy reads directly (np.asarray) cannot be seen.")

    @property
    def sees_ops(self) -> bool:
        return self.is_recording and bool(tf.executing_eagerly())

    @contextmanager
    def setting(self, **values: object) -> Iterator[None]:
        old = {name: getattr(self, name) for name in values}
        vars(self).update(values)
        try:
            yield
        finally:
            vars(self).update(old)

    def here(self) -> Stack:
        return self.stack or self.run.stacks.capture()

    def add(self, op: str, role: Role, inputs: list[Value], stack: Stack) -> Step:
        tapes = self.tapes
        # stop_gradient halts the tapes for its own op, which is the boundary, and for the conversion of its argument.
        if internals.tapes_are_stopped() and not any(f._function == "stop_gradient" for f in stack.library_frames):
            tapes = _NO_TAPES
        step = self.log.add(op, role, inputs, stack, tapes)
        step.during, step.derivative_of = self.during, self.derivative_of
        return step

    def produce(self, step: Step, tensors: Sequence[Any]) -> None:
        derived = step.role is not Role.SHAPE and any(value.derived for value in step.inputs)
        for tensor in tensors:
            value = self.values[tensor_id(tensor)] = Value(step, tensor, derived)
            step.outputs.append(value)

    def value_of(self, tensor: Any, stack: Stack) -> Value:
        """The value that an op would get, as a new leaf if the tensor was not met before."""
        key = tensor_id(tensor)
        if (value := self.values.get(key)) is not None:
            return value
        if tensor.dtype == tf.resource and (holder := self.variable_at(tensor)) is not None:
            return self.version_of(holder, stack)
        origin = self.origins.pop(key, None) or Origin(Role.INPUT)
        step = self.log.add(origin.role.capitalize(), origin.role, [], origin.stack or stack)
        step.origin = origin.source
        self.produce(step, [tensor])
        step.outputs[0].derived = self.has_exits and origin.stack is not None
        return step.outputs[0]

    def variable_at(self, handle: Any) -> Holder | None:
        holder = self.holders.get(tensor_id(handle))
        if holder is None and (variable := internals.variable_behind(handle)) is not None:
            holder = self.holder_of(variable)
        return holder

    def holder_of(self, source: Any) -> Holder:
        """For a variable, or a tensor that gradients are asked for."""
        is_variable = isinstance(source, tf.Variable)
        key = tensor_id(source.handle if is_variable else source)
        if key not in self.holders:
            holder = self._add_holder(key, source, is_variable)
            if not is_variable:
                holder.versions.append(self.value_of(source, self.here()))
                holder.versions[0].holder = holder
        return self.holders[key]

    def version_of(self, holder: Holder, stack: Stack) -> Value:
        if holder not in self._current:
            step = self.log.add("Variable", Role.STATE, [], self._written_at.get(holder, stack))
            tensor = state.read(holder.live)
            self._new_version(holder, step, tensor, carries_gradient(tensor) or bool(holder.live.trainable))
        return self._current[holder]

    def note_update(self, holders: list[Holder], applied: Sequence[Any], stack: Stack) -> None:
        known = (self.values.get(tensor_id(t)) for t in applied if type(t) is internals.EagerTensor)
        self.log.updates.append(UpdateRecord(holders, stack, [value for value in known if value is not None]))
        waiting = set(holders)
        for record in reversed(self.log.passes):
            if not waiting.isdisjoint(record.sources):
                record.applied = True
                waiting.difference_update(record.sources)
            if not waiting:
                break
        self._written_at.update(dict.fromkeys(holders, stack))
        self.run.loops.note_update(holders)

    def exit(self, op: str, tensor: Any) -> None:
        value = self.values.get(tensor_id(tensor))
        if value is not None and value.derived:
            step = self.add(op, Role.EXIT, [value], self.here())
            step.outputs.append(Value(step, tensor, True, on_host=True))
            self.has_exits = True

    def _add_holder(self, key: int, source: Any, is_variable: bool) -> Holder:
        holder = self.holders[key] = Holder(source, is_variable)
        self.log.holders.append(holder)
        return holder

    def _new_version(self, holder: Holder, step: Step, tensor: Any, derived: bool) -> None:
        value = Value(step, tensor, derived, holder)
        step.outputs.append(value)
        holder.versions.append(value)
        self._current[holder] = value

    def _fast_path(self, original: Any, context: Any, op: str, *args: Any) -> Any:
        if self.is_recording or kind_of(op).is_stateful:
            raise internals.Fallback("gradviz is recording")
        return original(context, op, *args)

    def _execute(
        self, original: Any, op_name: Any, num_outputs: int, inputs: Any, attrs: Any, ctx: Any, name: Any = None
    ) -> Any:
        op = op_name if type(op_name) is str else op_name.decode()
        kind = kind_of(op)

        def run() -> Any:
            if kind.has_seed:
                return self.streams.draw(op, num_outputs, inputs, attrs)
            return original(op_name, num_outputs, inputs, attrs, ctx, name)

        if not all(type(tensor) is internals.EagerTensor for tensor in inputs):
            return run()  # it raises, in TensorFlow's own words
        if kind.is_plumbing:
            return self._plumbing(op, kind, inputs, run)
        if op == "AssignVariableOp" and self._born.get(tensor_id(inputs[0])):
            return self._initialise(inputs[0], inputs[1], run)
        written = [self.variable_at(t) for t in inputs if t.dtype == tf.resource] if kind.may_write else ()
        if any(written):
            return self._write(op, [holder for holder in written if holder], inputs, run)
        if not self.is_recording:
            return self.draws.in_order.pop(0) if kind.role is Role.RANDOM and self.draws.in_order else run()
        self.run.count_op()
        stack = self.here()
        if self.enclosure is not None:
            self._cut_captures(self.enclosure, inputs, stack)
        step = self.add(op, kind.role, [self.value_of(tensor, stack) for tensor in inputs], stack)
        if kind.role is Role.STOP:
            step.label = _library_function(stack)
        enclosure = self.enclosure
        if enclosure and not enclosure.passes_variables and any(tensor.dtype == tf.resource for tensor in inputs):
            step.tapes, step.label = _NO_TAPES, enclosure.name
        outputs = self._run_step(step, run, inputs)
        if kind.role is Role.RANDOM:
            outputs = self._as_drawn_before(step, outputs)
        step.call = Call(op, list(inputs), attrs, list(outputs or ()))
        self.produce(step, step.call.outputs)
        self._last = step
        return outputs

    @contextmanager
    def journaled(self, op: str, stack: Stack) -> Iterator[None]:
        """For native work that is not one recorded op."""
        if self.run.journal is not None:
            self.run.journal.about_to_run(FRAMEWORK, op, stack, False)
        try:
            yield
        finally:
            if self.run.journal is not None:
                self.run.journal.returned()

    def _run_step(self, step: Step, run: Callable[[], Any], inputs: Sequence[Any]) -> Any:
        journal = self.run.journal if self.during is None else None
        if journal is not None:
            journal.about_to_run(FRAMEWORK, step.op, step.stack, False)
        try:
            return run()
        except Exception as error:
            kind, hint = classify_forward(step.op, inputs, error)
            self.log.raised.append(Raised(kind, error, step, hint))
            raise
        finally:
            if journal is not None:
                journal.returned()

    def _as_drawn_before(self, step: Step, outputs: Any) -> Any:
        before = self.draws.outputs.setdefault(step.key, list(outputs))
        same_form = [(t.shape, t.dtype) for t in before] == [(t.shape, t.dtype) for t in outputs]
        return list(before) if same_form else outputs

    def _plumbing(self, op: str, kind: OpKind, inputs: Any, run: Callable[[], Any]) -> Any:
        outputs = run()
        if op == "VarHandleOp":
            self._born[tensor_id(outputs[0])] = True
        elif self.is_recording and kind.gives_batch:
            step = self.log.add(op, Role.INPUT, [], self.here())
            outputs = self._as_drawn_before(step, outputs)
            self.produce(step, outputs)
            step.origin = outputs  # it may hold what a dataset took from the graph
            for value in step.outputs:
                value.derived = self.has_exits
        elif self.is_recording and "Dataset" in op:
            for tensor in inputs:
                self.exit(op, tensor)
        return outputs

    def _initialise(self, handle: Any, tensor: Any, run: Callable[[], Any]) -> Any:
        """A new variable's first value. The variable is still being constructed, so it cannot be asked anything."""
        key = tensor_id(handle)
        self._born[key] = False
        variable = internals.variable_behind(handle)
        if self.is_recording and variable is not None:
            holder, stack = self._add_holder(key, variable, True), self.here()
            self._written_at[holder] = stack
            if self._is_derived([tensor]):
                step = self.add("AssignVariableOp", Role.ASSIGN, [self.value_of(tensor, stack)], stack)
                step.label = "tf.Variable"
                self._new_version(holder, step, tensor, derived=True)
        return run()

    def _write(self, op: str, holders: list[Holder], inputs: Any, run: Callable[[], Any]) -> Any:
        holder, replaces = holders[0], op == "AssignVariableOp"
        for each in holders:
            self.variables.before_write(each.live)
        data = [tensor for tensor in inputs if tensor.dtype != tf.resource]
        stack = self.here() if self.is_recording else None
        step = None
        if stack is not None and not holder.is_source:
            self.run.count_op()
            current = None if replaces else self._current.get(holder)
            if self._is_derived(data) or (current is not None and current.step.role is Role.ASSIGN):
                old = [] if replaces else [self.version_of(holder, stack)]
                step = self.add(op, Role.ASSIGN, [self.value_of(tensor, stack) for tensor in data] + old, stack)
                step.label = "assign"
        outputs = self._run_step(step, run, inputs) if step else run()
        for each in holders:
            self._current.pop(each, None)
        if stack is not None:
            self._written_at[holder] = stack
        if step is not None:
            self._new_version(holder, step, state.read(holder.live), derived=True)
        elif stack is not None and holder.is_source:
            self.note_update([holder], data, stack)
        # Loading weights into a model that the checked code has just built is set-up, and it stays.
        is_set_up = replaces and self.log.scope is None and len(self.tapes) == 1 and not self.log.passes
        if is_set_up and tensor_id(holder.live.handle) in self._born:
            self.variables.accept(holder.live)
        return outputs

    def _is_derived(self, tensors: list[Any]) -> bool:
        """Whether any depends on a variable, or may do so by way of NumPy."""
        keys = [tensor_id(tensor) for tensor in tensors]
        from_host = (self.has_exits and (origin := self.origins.get(key)) and origin.stack for key in keys)
        return any((value := self.values.get(key)) and value.derived for key in keys) or any(from_host)

    def _cut_captures(self, enclosure: Enclosure, inputs: Any, stack: Stack) -> None:
        """Put an unrecorded copy in place of each outer tensor that the enclosed code closed over."""
        for slot, tensor in enumerate(inputs):
            value = self.values.get(tensor_id(tensor))
            if value and value.derived and value.step.position < enclosure.start and isinstance(inputs, list):
                step = self.log.add("Capture", Role.MOVE, [value], stack)
                step.label = enclosure.name
                self.produce(step, internals.run_op("Identity", 1, [tensor], ("T", tensor.dtype.as_datatype_enum)))
                inputs[slot] = step.outputs[0].live

    def _record_gradient(self, original: Any, op: str, inputs: Any, attrs: Any, outputs: Any) -> None:
        step, self._last = self._last, None
        if step is None or not outputs or not step.outputs or outputs[0] is not step.outputs[0].live:
            original(op, inputs, attrs, outputs)
        elif step.tapes:
            original(op, inputs, tagged(attrs, step), outputs)

    def _to_tensor(self, original: Any, value: Any, ctx: Any, dtype: Any = None) -> Any:
        tensor = original(value, ctx, dtype)
        if self.is_recording and tensor is not value:
            is_data = isinstance(value, np.ndarray) or (self.has_exits and type(value) not in (int, bool))
            stack = self.here() if is_data and self.during is None else None
            self.origins[tensor_id(tensor)] = Origin(Role.CONSTANT, stack, value)
        return tensor

    def _to_host(self, original: Any, tensor: Any, *args: Any, **kwargs: Any) -> Any:
        if self.is_recording and self.during is None:
            self.exit(_EXIT_NAMES[original.__name__], tensor)
        return original(tensor, *args, **kwargs)


def __array__(tensor: Any, dtype: Any = None, copy: bool | None = None) -> Array:
    """What NumPy would have made of the tensor's buffer, which is hidden during a run."""
    view = np.asarray(internals.view_of(tensor)).view()
    view.flags.writeable = False
    return np.array(view, dtype) if copy else np.asarray(view, dtype)


def _library_function(stack: Stack) -> str:
    """The library function that holds a stop; empty if the user wrote the stop."""
    names = (frame._function for frame in stack.library_frames if "python/util/" not in frame.file.replace("\\", "/"))
    return next((name for name in names if not _ONLY_FORWARDS.search(name)), "")


def tagged(attrs: Any, step: Step) -> tuple[Any, ...]:
    return (*(attrs or ()), TAG, step)


def untagged(attrs: Any) -> tuple[Any, Step | None]:
    return (attrs[:-2] or None, attrs[-1]) if attrs and attrs[-2] is TAG else (attrs, None)
