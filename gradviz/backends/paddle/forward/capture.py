"""The forward hook: every op becomes a step of the log."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache, partial
from typing import Any

import numpy as np
import paddle

from gradviz.backends.paddle import internals
from gradviz.backends.paddle.backward.observer import Observer, own_edges
from gradviz.backends.paddle.errors import classify_forward
from gradviz.backends.paddle.forward.boundaries import Boundaries, Boundary
from gradviz.backends.paddle.forward.calls import Call, Slot, new_tensors, swapped, tensors_in
from gradviz.backends.paddle.forward.housekeeping import is_housekeeping
from gradviz.backends.paddle.forward.ops import hook_ops
from gradviz.backends.paddle.forward.recomputed import RecomputedBlocks
from gradviz.backends.paddle.forward.values import Values, Write
from gradviz.backends.paddle.holds import PaddleHolds
from gradviz.backends.paddle.internals import Tensor
from gradviz.backends.paddle.log_types import LiveHolder, LiveStep, LiveValue
from gradviz.backends.paddle.measure import FRAMEWORK, is_tensor
from gradviz.backends.paddle.state import State
from gradviz.backends.paddle.vocabulary import OpKind
from gradviz.record.cpython.patches import Patches
from gradviz.record.keeping.keeper import Keeper
from gradviz.record.log import Raised
from gradviz.record.run import Run
from gradviz.record.source.names import named_objects
from gradviz.trace.roles import Role
from gradviz.trace.source import NO_STACK, Stack

_FITS_FLOAT32 = 1e38
_FILLS = {"full": 1, "full_like": 1, "assign_value_": 3}  # the argument that holds the elements


class Capture:
    def __init__(self, run: Run) -> None:
        self.run = run
        self.state = State()
        self.observer = Observer(run.journal)
        self.values = Values(run.stacks, self.state, self.observer, self.tensors_in_sight)
        self.log = self.values.log
        self.keeper = Keeper(self.log, PaddleHolds(self.values))
        self.recomputed = RecomputedBlocks(self.keeper)
        self.boundaries = Boundaries(run, self.log)
        self.is_quiet = False  # while set, nothing is recorded
        self.is_busy = False  # gradviz itself is at work, so not even writes count
        self.has_run_ops = False
        # `UpdateHooks` sets this: it notes a write that is a hand-written update, and says whether it was one.
        self.note_if_update: Callable[[LiveHolder, LiveValue, Stack], bool] = lambda holder, value, stack: False
        self.unsettled: Callable[[], None] | None = None  # ends the last step, which no hook could see return
        self._is_housekeeping = cache(is_housekeeping)

    def install(self, patches: Patches) -> None:
        self.boundaries.install(patches)
        hook_ops(patches, self.op)

    @contextmanager
    def quietly(self, is_quiet: bool = True, is_busy: bool = False) -> Iterator[None]:
        outer = self.is_quiet, self.is_busy
        self.is_quiet, self.is_busy = is_quiet, is_busy
        try:
            yield
        finally:
            self.is_quiet, self.is_busy = outer

    def busy(self) -> AbstractContextManager[None]:
        return self.quietly(is_busy=True)

    def settle(self) -> None:
        if (finish := self.unsettled) is not None:
            self.unsettled = None
            with self.busy():
                finish()

    def here(self) -> Stack | None:
        """The current stack, or None where nothing is to be recorded."""
        if self.is_quiet or not paddle.in_dynamic_mode():
            return None
        self.settle()
        stack = self.run.stacks.capture()
        return None if self._is_housekeeping(stack) else stack

    def objects_in_sight(self) -> list[tuple[str, Any]]:
        frames = self.run.stacks.user_frames() if self.run.stacks.base else []
        return list(named_objects([self.run.target.names(), *(frame.f_locals for frame in frames)]))

    def tensors_in_sight(self) -> list[Any]:
        found: list[Any] = [
            item for _, item in (*self.objects_in_sight(), *named_objects([{"wrt": self.run.options.wrt}]))
        ]
        layers = (item for item in found if issubclass(type(item), paddle.nn.Layer))
        return [*filter(is_tensor, found), *(parameter for layer in layers for parameter in layer.parameters())]

    def op(self, kind: OpKind, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self.is_busy:
            return function(*args, **kwargs)
        self.has_run_ops = True
        stack = self.here()
        targets = tensors_in((args, kwargs))[kind.writes : kind.writes + 1] if kind.writes is not None else []
        targets = targets or tensors_in(kwargs.get("out"))
        if stack is None or (targets and id(targets[0]) in self.values.unused):
            return self.unrecorded(partial(function, *args, **kwargs), targets)
        self.run.count_op()
        self.is_quiet = self.is_busy = True
        try:
            self.keeper.tidy()
            return self._recorded(kind, function, args, kwargs, targets, stack)
        finally:
            self.is_quiet = self.is_busy = False

    def unrecorded(self, action: Callable[[], Any], targets: Sequence[Tensor]) -> Any:
        """Run an op that gets no step. What it overwrites must still be put back, and read anew."""
        with self.busy():
            for target in targets:
                self.values.keep(target)
                self.values.note_write(target, Write(NO_STACK))
            return action()

    def attempt(self, name: str, stack: Stack, action: Callable[[], Any], failed: Callable[[], LiveStep]) -> Any:
        """Run an op. If it raises, `failed` gives the step to blame."""
        try:
            with self.run.journaled(FRAMEWORK, name, stack):
                return action()
        except Exception as error:
            kind, hint = classify_forward(error)
            self.log.raised.append(Raised(kind, error, failed(), hint))
            raise

    def note_hidden(self, step: LiveStep, boundary: Boundary | None) -> None:
        """Where autograd is off, note which outputs would require a gradient but for that."""
        if step.role is not Role.SHAPE and any(v.live.requires_grad or v.live.hidden_by for v in step.inputs):
            for value in step.outputs:
                if value.live.is_float and not value.live.requires_grad:
                    value.live.hidden_by = boundary

    def note_written(self, target: Tensor, value: LiveValue) -> None:
        """Note that the tensor, or the parameter whose memory it shares, now holds the value."""
        holder, storage = self.values.holders.get(id(target)), value.live.storage
        if holder is None and value.live.from_gradient:
            holder = next((h for h in self.log.holders if h.versions and h.versions[-1].live.storage == storage), None)
        stack = value.step.stack
        is_update = holder is not None and value.live.from_gradient and self.note_if_update(holder, value, stack)
        self.values.note_write(target, Write(stack, value, is_update))

    def number(self, number: Any, stack: Stack) -> LiveValue:
        array = np.array(number, np.float32 if isinstance(number, float) and abs(number) < _FITS_FLOAT32 else None)
        return self.values.leaf(paddle.to_tensor(array), Role.CONSTANT, stack, number)

    def _recorded(
        self, kind: OpKind, function: Any, args: Any, kwargs: Any, targets: list[Tensor], stack: Stack
    ) -> Any:
        values = self.values
        boundary = self.boundaries.current
        call, given = self._take_apart(kind, function, args, kwargs, stack)
        is_tracked = boundary is None and kind.role not in (Role.SHAPE, Role.STOP)
        inputs = [values.of(item, stack, is_tracked) if is_tensor(item) else self.number(item, stack) for item in given]
        call.written = tuple(slot for slot, item in enumerate(given) if targets and item is targets[0])[:1]
        edges = self._own_edges(kind, call, given) if paddle.is_grad_enabled() else {}
        step: LiveStep | None = None
        if edges:
            args, kwargs = call.arguments(lambda slot: edges.get(slot, given[slot]))

        def add() -> LiveStep:
            role = Role.CONSTANT if not inputs else kind.role
            added = step or values.add(kind.name, role, inputs, stack)
            added.call = call
            added.in_place = bool(targets)
            return added

        if call.written:  # afterwards the tensor has another node
            step = add()
            self.observer.tap(step, call.written[0], targets[0])
        result = self.attempt(kind.name, stack, partial(function, *args, **kwargs), add)
        originals = {id(edge): given[slot] for slot, edge in edges.items()}
        outputs = targets or new_tensors(call, result, {*map(id, given), *originals})
        if outputs:
            self._finish(add(), outputs, edges, boundary, bool(targets))
            self._note_fill(values.log.steps[-1], args)
            self.recomputed.note_op(values.log.steps[-1])
        if _has_sparse_gradient(kind, call):  # a replay gives each input an edge of its own
            call.args[-1] = False
        if kind.keeps_statistics:
            for statistic in given[1:3]:  # the running mean and variance
                values.note_write(statistic, Write(stack))
        return originals.get(id(result), result)

    def _finish(
        self, step: LiveStep, outputs: list[Tensor], edges: Any, boundary: Boundary | None, writes: bool
    ) -> None:
        values = self.values
        is_on = paddle.is_grad_enabled()
        for output in outputs:
            # To autograd, an overwritten tensor is the op's result only if it had no history or has a new one.
            takes_over = (is_on and not output.is_leaf) or (output.stop_gradient and id(output) not in values.holders)
            value = values.produce(step, output, is_bound=not writes or takes_over)
            if writes:
                self.note_written(output, value)
                if takes_over:
                    values.flags.pop(id(output), None)
        if not is_on:
            self.note_hidden(step, boundary)
        elif not all(output.stop_gradient for output in outputs):
            self.observer.attach(step, edges.items(), outputs)
        elif step.role is not Role.STOP and any(value.live.requires_grad for value in step.inputs):
            assert step.call is not None
            step.call.blocked = tuple(range(len(step.inputs)))  # the op has no derivative

    def _note_fill(self, step: LiveStep, args: Sequence[Any]) -> None:
        """Treat a tensor filled from a Python number as a constant, which may be a value coming back from NumPy."""
        position = _FILLS.get(step.op, len(args))
        if position < len(args) and not is_tensor(args[position]) and self.values.has_exits:
            step.role = Role.CONSTANT
            step.inputs = []
            step.origin = args[position]
            step.outputs[0].derived = True

    def _own_edges(self, kind: OpKind, call: Call, given: list[Any]) -> dict[int, Any]:
        """Make, by slot, the tensors that the op gets in place of its inputs and on which its gradients are read."""
        if kind.role in (Role.SHAPE, Role.STOP, Role.COMPARE, Role.ARGMAX):
            return {}
        tensors = ((slot, item) for slot, item in enumerate(given) if is_tensor(item) and slot not in call.written)
        if kind.name == "run_program":
            self.run.note_unchecked("A model from `paddle.jit.load` ran as one op, whose inside was not looked at.")
            call.function = None
            return dict(tensors)
        if _has_sparse_gradient(kind, call):  # which the node of an edge cannot take
            return dict(tensors)
        with nullcontext() if call.precision is None else internals.under_precision(None):
            return own_edges(kind.name, given, call.written)

    def _take_apart(self, kind: OpKind, function: Any, args: Any, kwargs: Any, stack: Stack) -> tuple[Call, list[Any]]:
        """Split a call into a template with slots, and its inputs: tensors, and the numbers that count as operands."""
        given: list[Any] = []

        def slot(tensor: Tensor) -> Any:
            if not internals.has_elements(tensor) and tensor.stop_gradient and kind.writes is None:
                return tensor
            given.append(tensor)
            return Slot(len(given) - 1)

        def part(item: Any) -> Any:
            if kind.takes_numbers and self._is_operand(item, stack):
                given.append(item)
            return swapped(item, slot)

        template = [part(item) for item in args[::-1]][::-1] if kind.is_reflected else [part(item) for item in args]
        call = Call(function, template, swapped(kwargs, slot), precision=internals.mixed_precision())
        call.bias = kind.bias if kind.bias is not None and kind.bias < len(given) else None
        call.streams = paddle.get_rng_state() if kind.draws else None
        return call, given

    def _is_operand(self, number: Any, stack: Stack) -> bool:
        """Whether a number deserves a node: it may explain a zero or an Inf, or have come out of the graph."""
        if isinstance(number, np.ndarray):
            return number.dtype.kind in "fiu"
        if not isinstance(number, float | np.floating):
            return False
        is_special = number == 0 or not math.isfinite(number)
        return bool(is_special) or (self.values.has_exits and not self.run.stacks.is_literal(stack, float(number)))


def _has_sparse_gradient(kind: OpKind, call: Call) -> bool:
    return kind.name == "embedding" and call.args[-1] is True
