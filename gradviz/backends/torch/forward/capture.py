"""The forward hook: every op becomes a step of the log."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from gradviz.backends.torch import internals
from gradviz.backends.torch.backward.observer import FRAMEWORK, Edges, Observer, edges_of
from gradviz.backends.torch.errors import classify_forward
from gradviz.backends.torch.forward import arguments
from gradviz.backends.torch.forward.arguments import Kwargs
from gradviz.backends.torch.forward.calls import Call, Modes, autocast_for, tensors_in
from gradviz.backends.torch.forward.host import Host
from gradviz.backends.torch.forward.housekeeping import is_housekeeping
from gradviz.backends.torch.forward.memory import Edit, Region
from gradviz.backends.torch.forward.regions import Regions
from gradviz.backends.torch.forward.values import RECORDED, Values
from gradviz.backends.torch.forward.writes import Writes
from gradviz.backends.torch.holds import TorchHolds
from gradviz.backends.torch.log_types import TorchStep, TorchValue
from gradviz.backends.torch.measure import carries_gradient
from gradviz.backends.torch.randomness import CUDNN_DROPOUT, Draw, uses_cudnn_dropout
from gradviz.backends.torch.state import State
from gradviz.backends.torch.vocabulary import TRAINING_MODES, OpKind
from gradviz.record.keeping.keeper import Keeper
from gradviz.record.log import Raised
from gradviz.record.run import Run
from gradviz.trace.roles import Role
from gradviz.trace.source import NO_STACK, Stack

_UNRECORDED = Edit("An in-place op", NO_STACK)


class Capture:
    def __init__(self, run: Run) -> None:
        self.run = run
        self.modes = Modes()  # around the run
        self.state = State()
        self.observer = Observer(run.journal)
        self.values = Values(run, self.state, self.observer)
        self.log = self.values.log
        self.holds = TorchHolds(self.values, self.observer)
        self.keeper = Keeper(self.log, self.holds)
        self.state.memories.before_overwriting = self.keeper.before_overwriting
        self.regions = Regions(run, self.log)
        self.writes = Writes(self.values, self.state)
        self._host = Host(run, self.values, self.state.memories)
        self.quiet: Edit | None = None  # while set, ops are not recorded, and their writes go under this name
        self.is_in_rule = False  # inside a custom Function's forward
        self.has_run_ops = False
        self.on_result: Callable[[TorchStep, Any], None] = lambda step, result: None
        self._set_up: dict[Stack, bool] = {}
        self._bare_calls: dict[tuple[object, int], Call] = {}

    @contextmanager
    def quietly(self, edit: Edit | None = _UNRECORDED) -> Iterator[None]:
        outer, self.quiet = self.quiet, edit
        try:
            yield
        finally:
            self.quiet = outer

    def here(self, skip: int = 2) -> Stack | None:
        """Capture the current stack, or return None where nothing is recorded.

        `skip` frames are known to be gradviz's.
        """
        if self.quiet is not None:
            return None
        stack = self.run.stacks.capture(skip)
        if stack not in self._set_up:
            self._set_up[stack] = is_housekeeping(stack)
        return None if self._set_up[stack] else stack

    def op(self, function: Any, kind: OpKind, args: Sequence[Any], kwargs: Kwargs) -> Any:
        """Run one op and record it: by `_ordinary` if nothing about it is special, else by `_recorded`."""
        self.has_run_ops = True
        if kwargs and kwargs.get("generator") is not None:
            self.state.keep_stream(kwargs["generator"])
        stack = self.here(3)
        if stack is None and self.quiet is None and kind.name == "copy_" and self._is_activation(args[-1]):
            stack = self.run.stacks.capture()  # load_state_dict, given weights that the step has computed
        if stack is None:
            return self._unrecorded(function, kind, args, kwargs)
        self.run.count_op()
        self.quiet = _UNRECORDED
        try:
            self.keeper.tidy()
            if kind.role is Role.EXIT:
                return self._exit(function, kind, args, kwargs, stack)
            is_ordinary = kind.is_ordinary and self.run.journal is None and arguments.is_ordinary_call(kwargs)
            if is_ordinary and not kwargs and kind.takes_all_in_order and arguments.are_plain(args):
                call = self._bare_calls.get((function, len(args))) or self._bare_call(function, kind, args)
                return self._ordinary(call, kind, args, args, kwargs, stack)
            call, given = arguments.take_apart(function, kind, args, kwargs, self._host.is_operand)
            way = self._ordinary if is_ordinary and arguments.are_plain(given) else self._recorded
            return way(call, kind, given, args, kwargs, stack)
        finally:
            self.quiet = None

    def attempt(self, name: str, stack: Stack, action: Callable[[], Any], failed: Callable[[], TorchStep]) -> Any:
        """Run an op, with a note in the crash journal. If it raises, `failed` adds the step that gets the blame."""
        journal = self.run.journal
        if journal is not None:
            journal.about_to_run(FRAMEWORK, name, stack, False)
        try:
            return action()
        except Exception as error:
            self._note_raised(failed(), error)
            raise
        finally:
            if journal is not None:
                journal.returned()

    def note_tracking(self, step: TorchStep, region: Region | None, in_transform: bool = False) -> None:
        """Where autograd is off, note which outputs would require a gradient but for that.

        With `in_transform`, torch.func follows an input, which the input's own flag does not show.
        """
        if in_transform or any(value.live.requires_grad or value.live.hidden_by for value in step.inputs):
            for value in step.outputs:
                if carries_gradient(value.live.tensor):
                    value.live.requires_grad = region is None and step.role is not Role.STOP
                    value.live.hidden_by = region

    def _note_raised(self, step: TorchStep, error: Exception) -> None:
        kind, hint = classify_forward(error, [own for v in step.inputs if (own := v.live.original()) is not None])
        self.log.raised.append(Raised(kind, error, step, hint))

    def _note_unseen_function(self, kind: OpKind, args: Sequence[Any], stack: Stack) -> bool:
        """Say whether a custom Function that got past the hook runs this op, and if so list it as unchecked.

        Such an op must not be run again for a toggle, which would take its derivative in place of the Function's.
        """
        if torch.is_grad_enabled() or self.is_in_rule:
            return False
        return self.values.unseen_calls.note_op(kind.name, args, stack)

    def _is_activation(self, tensor: Tensor) -> bool:
        return self.values.known(tensor) is not None and tensor.grad_fn is not None

    def _unrecorded(self, function: Any, kind: OpKind, args: Sequence[Any], kwargs: Kwargs) -> Any:
        targets = (*arguments.targets_of(kind, args, kwargs), *arguments.statistics_of(kind, args, kwargs))
        self.writes.keep(targets, self.quiet or _UNRECORDED)
        result = function(*args, **kwargs)
        if not kind.writes:
            self.state.memories.note_born(tensors_in(result), tensors_in([args[:1], kwargs]))
        return result

    def _exit(self, function: Any, kind: OpKind, args: Sequence[Any], kwargs: Kwargs, stack: Stack) -> Any:
        tensor = internals.layers_of(args[0])[-1]
        value = self.values.of(tensor, stack) if tensor.requires_grad or self.values.known(tensor) else None

        def failed() -> TorchStep:
            return self.values.add(kind.name, Role.OTHER, [] if value is None else [value], stack)

        result = self.attempt(kind.name, stack, lambda: function(*args, **kwargs), failed)
        self._note_unseen_function(kind, args, stack)  # it may be the Function's only op, with the rest in NumPy
        if value is not None:
            self._host.note_exit(kind.name, tensor, value, stack)
        return result

    def _bare_call(self, function: Any, kind: OpKind, tensors: Sequence[Tensor]) -> Call:
        call, _ = arguments.take_apart(function, kind, tensors, {}, self._host.is_operand)
        call.is_bare = True
        return self._bare_calls.setdefault((function, len(tensors)), call)

    def _ordinary(
        self, call: Call, kind: OpKind, tensors: Sequence[Tensor], args: Sequence[Any], kwargs: Kwargs, stack: Stack
    ) -> Any:
        """Record an op that only makes new tensors from plain ones. It must log what `_recorded` would, but faster."""
        values = self.values
        inputs = [values.of(tensor, stack, is_tracked=True) for tensor in tensors]
        first_node = internals.next_node_number()
        try:
            result = call.function(*args, **kwargs)
        except Exception as error:
            step = values.add(kind.name, kind.role, inputs, stack)
            step.call = call
            self._note_raised(step, error)
            raise
        if type(result) is Tensor and values.known(result) is None:
            outputs = [result]
        else:
            call, outputs = arguments.new_tensors(call, result, tensors)
            if not outputs:
                return result
        step = self.log.add(kind.name, kind.role, inputs, stack, RECORDED)
        step.call = call
        for output in outputs:
            values.produce(step, output)
        node = outputs[0].grad_fn if len(outputs) == 1 else None
        if node is None or not self.observer.attach_directly(step, tensors, node):
            self._attach(step, edges_of(enumerate(tensors)), zip(step.outputs, outputs, strict=True), first_node)
        return result

    def _attach(
        self, step: TorchStep, edges: Edges, outputs: Iterable[tuple[TorchValue, Tensor]], first_node: int
    ) -> None:
        """Hook the op's autograd nodes, and note the inputs to which autograd made no edge."""
        reached = self.observer.attach(step, edges, outputs, first_node) if edges else set()
        if len(reached) < len(edges) and step.role is not Role.STOP and step.call is not None:
            step.call = replace(step.call, blocked=tuple(slot for slot in edges.values() if slot not in reached))

    def _note_mode(self, kind: OpKind, kwargs: Kwargs, results: Sequence[TorchValue]) -> None:
        """Note dropout or batch normalisation that was called as for inference. Dropout then returns its input."""
        if kind.name in TRAINING_MODES and kwargs.get("training") is False and kwargs.get("p") != 0:
            self.log.switched_off.append((results[0], TRAINING_MODES[kind.name]))

    def _recorded(
        self, call: Call, kind: OpKind, given: list[Any], args: Sequence[Any], kwargs: Kwargs, stack: Stack
    ) -> Any:
        """Record any op: one that writes in place, draws, has numeric operands, or runs in a special mode."""
        values = self.values
        region = self.regions.current
        is_wrapped = internals.in_transform()
        slots = [slot for slot, item in enumerate(given) if isinstance(item, Tensor)]
        targets = arguments.targets_of(kind, args, kwargs)
        if targets:
            self.writes.aim_at_bases(call, given, targets)
        inputs = [
            values.of(internals.layers_of(item)[-1] if is_wrapped else item, stack, region is None)
            if isinstance(item, Tensor)
            else self._host.value_of(item, stack)
            for item in given
        ]
        if is_wrapped:  # torch.func names its sources only when it takes the pass
            for slot in slots:
                inputs[slot].derived |= given[slot].requires_grad
        first_node = internals.next_node_number()
        if region is None and len(set(inputs)) < len(inputs) and not targets:
            args, kwargs = arguments.separate_repeats(call, given, slots)
        tensors = [given[slot] for slot in slots]
        edges = edges_of(arguments.layered(slots, tensors) if is_wrapped else zip(slots, tensors, strict=True))
        call.autocast = autocast_for(tensors)
        if kind.draws and tensors:
            self.state.keep_stream(tensors[0].device)
            call.draw = Draw(kwargs.get("generator") or tensors[0].device)
            if uses_cudnn_dropout(kind.name, args):
                call.draw.rewind()  # so that a toggle gets the same masks
                self.run.note_unchecked(CUDNN_DROPOUT)
        edit = Edit(kind.name, stack)
        if targets or kind.keeps_statistics:
            self.writes.before(call, given, arguments.statistics_of(kind, args, kwargs), edit)

        def add() -> TorchStep:
            role = arguments.role_of(kind, call, inputs) if inputs else Role.CONSTANT
            edit.step = step = values.add(
                arguments.stop_name(kind, stack) if role is Role.STOP else kind.name, role, inputs, stack
            )
            step.in_place = bool(targets)
            is_batched = is_wrapped and any(map(internals.is_batched, tensors))
            step.call = None if is_batched or self._note_unseen_function(kind, args, stack) else call
            step.label = arguments.ASSIGN_LABELS.get(kind.name, "") if role is Role.ASSIGN else ""
            return step

        result = self.attempt(kind.name, stack, lambda: call.function(*args, **kwargs), add)
        shown = result[0] if kind.name == "_unpack_dual" else result  # the tangent gets a step of its own
        outputs = [given[slot] for slot in call.written]
        if not outputs:
            call, outputs = arguments.new_tensors(call, shown, tensors)
        if not outputs:
            self._note_mode(kind, kwargs, inputs)
            return result
        step = add()
        for output in outputs:
            plain = internals.layers_of(output)[-1] if is_wrapped else output
            values.produce(step, plain, is_bound=not targets or self.writes.takes_over(plain))
        self._note_mode(kind, kwargs, step.outputs)
        if not inputs:
            self._host.note_origin(step, args)
        elif not torch.is_grad_enabled():
            self.note_tracking(step, region, is_wrapped and any(tensor.requires_grad for tensor in tensors))
        elif edges:
            pairs = arguments.layered(step.outputs, outputs) if is_wrapped else zip(step.outputs, outputs, strict=True)
            self._attach(step, edges, pairs, first_node)
        if targets:
            self.writes.after(step)
        elif kind.role is Role.ASSIGN or "requires_grad" in kwargs or kind.name.endswith("_dual"):
            self.on_result(step, result)
        return result
