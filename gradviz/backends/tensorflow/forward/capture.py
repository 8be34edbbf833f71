"""The state that all hooks of a run share: the log, and which value each live tensor and variable has in it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from types import CodeType
from typing import Any

import tensorflow as tf

from gradviz.backends.tensorflow import devices, internals, state
from gradviz.backends.tensorflow.backward.light_tapes import Checkpoint
from gradviz.backends.tensorflow.errors import classify_forward
from gradviz.backends.tensorflow.forward.draws import Draws
from gradviz.backends.tensorflow.forward.first_values import lacks_first_value, supply_first_value
from gradviz.backends.tensorflow.holds import TensorFlowHolds, existing, values_in, with_tensors
from gradviz.backends.tensorflow.internals import tensor_id
from gradviz.backends.tensorflow.log_types import (
    Attrs,
    Call,
    TfHolder,
    TfLog,
    TfPass,
    TfStep,
    TfTensor,
    TfValue,
    TfVariable,
)
from gradviz.backends.tensorflow.measure import carries_gradient
from gradviz.record.keeping.keeper import Keeper
from gradviz.record.keeping.recall import Gone
from gradviz.record.log import OWN_TAPE, Holder, Log, Raised, Value
from gradviz.record.optimizers import OptimizerFacts
from gradviz.record.rehearsal.loops import LoopNotes
from gradviz.record.run import Run
from gradviz.trace.roles import Role
from gradviz.trace.source import Stack

FRAMEWORK = "TensorFlow"
TAG = "_gradviz_step"  # the attribute through which a derivative finds its step
LOGITS = "_gradviz_logits"  # the attribute of a softmax or a sigmoid that holds its input, as its op would in a graph
NO_TAPES: frozenset[int] = frozenset()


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
    checkpoint: Checkpoint | None  # of the outermost `recompute_grad` around it


class Capture:
    def __init__(self, run: Run, streams: state.Streams, draws: Draws) -> None:
        self.run = run
        self.loops: LoopNotes = run
        self.log: TfLog = Log(run.stacks, existing)
        self.optimizer_facts = OptimizerFacts()
        self.updated_frozen: set[int] = set()  # the ids of variables that were frozen when an optimizer got them
        self.variables = state.Variables()
        self.streams = streams
        self.draws = draws
        self.tapes = frozenset({OWN_TAPE})
        self.accumulators: set[int] = set()  # the numbers of the tapes that stand for forward mode
        self.is_recording = True
        self.during: TfPass | None = None
        self.derivative_of: TfStep | None = None
        self.stack: Stack | None = None  # stands in for the Python stack while a graph or a derivative runs
        self.enclosure: Enclosure | None = None
        self.opened_functions = 0  # how many tf.functions are running op by op
        self.redrawn: list[TfStep] = []  # random ops that a derivative would run again with other draws
        self.values: dict[int, TfValue] = {}  # by tensor id
        self.holds = TensorFlowHolds(self.values, draws)
        self.keeper = Keeper(self.log, self.holds, run.keeps_anchors)
        self.holders: dict[int, TfHolder] = {}  # by the id of the handle, or of the tensor
        self.origins: dict[int, Origin] = {}
        self.current: dict[TfHolder, TfValue] = {}  # each variable's newest version, until it is written
        self.written_at: dict[TfHolder, Stack] = {}
        self.keras_train_steps: set[CodeType] = set()  # the code of `Model.train_step`, in each Keras
        self.has_exits = False  # a derived value has left TensorFlow, as through `.numpy()`
        self.has_other_workers = False  # a strategy has replicas in other processes
        self.held_writes = 0  # how many ops were kept from writing a file

    @property
    def sees_ops(self) -> bool:
        return self.is_recording and bool(tf.executing_eagerly())

    @contextmanager
    def setting(self, **values: object) -> Iterator[None]:
        """Set attributes of the capture for the length of the block."""
        old = {name: getattr(self, name) for name in values}
        vars(self).update(values)
        try:
            yield
        finally:
            vars(self).update(old)

    def here(self, skip: int = 0) -> Stack:
        return self.stack or self.run.stacks.capture(skip + 1)

    def add(self, op: str, role: Role, inputs: list[TfValue], stack: Stack) -> TfStep:
        tapes = self.tapes
        # stop_gradient halts the tapes for its own op, which is the boundary, and for the conversion of its argument.
        if internals.tapes_are_stopped() and not any(f._function == "stop_gradient" for f in stack.library_frames):
            tapes = NO_TAPES
        step = self.log.add(op, role, inputs, stack, tapes)
        step.during = self.during
        step.derivative_of = self.derivative_of
        return step

    def produce(self, step: TfStep, tensors: Sequence[TfTensor]) -> None:
        """Make the tensors the step's outputs."""
        derived = step.role is not Role.SHAPE and any(value.derived for value in step.inputs)
        for tensor in tensors:
            value = self.values[tensor_id(tensor)] = Value(step, tensor, derived)
            step.outputs.append(value)

    def value_of(self, tensor: TfTensor, stack: Stack) -> TfValue:
        """Find a tensor's value in the log. One that was not met before becomes a new leaf."""
        key = tensor_id(tensor)
        if (value := self.values.get(key)) is not None:
            return value
        if internals.is_handle(tensor) and (holder := self.variable_at(tensor)) is not None:
            return self.version_of(holder, stack)
        origin = self.origins.pop(key, None) or Origin(Role.INPUT)
        step = self.log.add(origin.role.capitalize(), origin.role, [], origin.stack or stack)
        step.origin = origin.source
        self.produce(step, [tensor])
        step.outputs[0].derived = self.has_exits and origin.stack is not None
        return step.outputs[0]

    def tensors_of(self, values: Sequence[TfValue]) -> list[TfTensor]:
        """Get the values' tensors, or raise `Gone`. Those that were let go last while the caller holds them."""
        with self._recalled(values):
            return [value.live for value in values]

    def calls_of(self, steps: Sequence[TfStep]) -> list[Call]:
        """Get the steps' calls with their tensors, in the same way."""
        calls = [step.call for step in steps if step.call is not None]
        with self._recalled([value for call in calls for value in values_in(call)]):
            return list(map(with_tensors, calls))

    @contextmanager
    def _recalled(self, values: Sequence[TfValue]) -> Iterator[None]:
        try:
            self.keeper.recall.bring_back(values)
            yield
        except Gone:  # also for a rule that was dropped
            self.keeper.recall.has_refused = True
            raise
        finally:
            self.keeper.recall.forget()

    def checkpoint_from(self, start: int) -> Checkpoint:
        return Checkpoint(start, self.keeper.recall, self.calls_of)

    def before_write(self, holder: TfHolder) -> None:
        """Save a variable's first value, and keep no other on its device that a write would have to copy."""
        saved = self.variables.before_write(holder.live)
        version = self.current.get(holder)
        if version is None or version.is_gone:
            return
        if not self.keeper.repeats_passes:  # else a pass that read it may be still to come
            self.keeper.before_overwriting([version])
        if version is holder.versions[0] and not version.is_gone:
            version.live = devices.to_host(version.live) if saved is None else saved

    def variable_at(self, handle: TfTensor) -> TfHolder | None:
        holder = self.holders.get(tensor_id(handle))
        if holder is None and (variable := internals.variable_behind(handle)) is not None:
            holder = self.holder_of(variable)
        return holder

    def holder_of(self, source: Any) -> TfHolder:
        """Find or add the holder of a variable, or of a tensor that gradients are asked for."""
        is_variable = isinstance(source, tf.Variable)
        key = tensor_id(source.handle if is_variable else source)
        if key not in self.holders:
            holder = self.add_holder(key, source, is_variable)
            if not is_variable:
                holder.versions.append(self.value_of(source, self.here()))
                holder.versions[0].holder = holder
        return self.holders[key]

    def version_of(self, holder: TfHolder, stack: Stack) -> TfValue:
        """Find a variable's current value in the log, and add it as a leaf if it is new."""
        if holder not in self.current:
            self.ensure_value(holder.live)
            step = self.log.add("Variable", Role.STATE, [], self.written_at.get(holder, stack))
            tensor = state.read(holder.live)
            self.new_version(holder, step, tensor, carries_gradient(tensor) or bool(holder.live.trainable))
        return self.current[holder]

    def ensure_value(self, variable: TfVariable) -> None:
        """Initialise a variable that a failed tf.function left without a value. That is no part of the log."""
        if lacks_first_value(variable):
            with self.setting(is_recording=False):
                supply_first_value(variable, self.variables)

    def note_update(
        self, holders: list[TfHolder], applied: Sequence[TfTensor], stack: Stack, optimizer: Any = None
    ) -> None:
        """Log a change of weights, and mark the newest pass that asked for each as applied."""
        known = (self.values.get(tensor_id(t)) for t in applied if type(t) is internals.EagerTensor)
        values = [value for value in known if value is not None]
        self.log.add_update(holders, stack, values, self.optimizer_facts.record_of(optimizer))
        waiting = set(holders)
        for record in reversed(self.log.passes):
            if not waiting.isdisjoint(record.sources):
                record.applied = True
                waiting.difference_update(record.sources)
            if not waiting:
                break
        self.written_at.update(dict.fromkeys(holders, stack))
        self.loops.note_update(holders, optimizer)

    def exit(self, op: str, tensor: TfTensor) -> None:
        """Log that a tensor left TensorFlow, if it depends on a variable or a watched tensor."""
        value = self.values.get(tensor_id(tensor))
        if value is not None and value.derived:
            step = self.add(op, Role.EXIT, [value], self.here())
            step.outputs.append(Value(step, tensor, True, on_host=True))
            self.has_exits = True

    def add_holder(self, key: int, source: Any, is_variable: bool) -> TfHolder:
        holder = self.holders[key] = Holder(source, is_variable)
        self.log.holders.append(holder)
        return holder

    def new_version(self, holder: TfHolder, step: TfStep, tensor: TfTensor, derived: bool) -> None:
        value = Value(step, tensor, derived, holder)
        step.outputs.append(value)
        holder.versions.append(value)
        self.current[holder] = value

    def run_step(self, step: TfStep, run: Callable[[], Any], inputs: Sequence[TfTensor]) -> Any:
        """Run the step's op under the crash journal, and log its exception."""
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


def tagged(attrs: Attrs, step: TfStep) -> tuple[Any, ...]:
    """Add the step to its op's attributes, which the tape hands back when it runs the derivative."""
    return (*(attrs or ()), TAG, step)


def untagged(attrs: Attrs) -> tuple[Any, TfStep | None]:
    return (attrs[:-2] or None, attrs[-1]) if attrs and attrs[-2] is TAG else (attrs, None)
