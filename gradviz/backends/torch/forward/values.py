"""Which value of the log a tensor is just now: it may be new, overwritten, or made where nothing was recorded."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from gradviz.backends.torch import internals
from gradviz.backends.torch.backward.observer import Observer, Tap, edges_of
from gradviz.backends.torch.forward.calls import Call, Slot, Window
from gradviz.backends.torch.forward.function_hook import UnseenCalls
from gradviz.backends.torch.forward.memory import Edit, Live, Region
from gradviz.backends.torch.log_types import TorchHolder, TorchLog, TorchStep, TorchValue
from gradviz.backends.torch.state import State
from gradviz.backends.torch.vocabulary import EARLIER
from gradviz.record.log import OWN_TAPE, Holder, Log, Value, ancestry
from gradviz.record.run import Run
from gradviz.trace.roles import Role
from gradviz.trace.source import Stack

RECORDED = frozenset({OWN_TAPE})
UNSEEN_EDIT = "edit outside autograd"
_RAN_UNSEEN = (
    "Some ops ran where they could not be seen (TorchScript, a C++ extension, another thread): "
    "each such stretch is one node, and a cut inside it cannot be located."
)
_NEARBY = 64  # values searched behind a new weight for the old one; enough for a hand-written Adam
# The `origin` of a tensor that the run may have made from an array, where no hook saw which array it was.
_UNKNOWN_ARRAY = object()


class Values:
    def __init__(self, run: Run, state: State, observer: Observer) -> None:
        self.log: TorchLog = Log(run.stacks, Live.original)
        self.holders: dict[int, TorchHolder] = {}  # by the tensor's id
        self.hooks: dict[TorchHolder, list[Any]] = {}  # the user's, on a leaf
        self.made_by: dict[TorchHolder, TorchStep] = {}  # for those that the run made
        self.has_old_graph = False
        self.unseen_calls = UnseenCalls(run)
        self.older_than_exits: set[int] | None = None  # ids of tensors; None until a value has left the graph
        self.on_subclass: Callable[[TorchValue, Tensor], None] = lambda value, tensor: None
        self._run = run
        self._state = state
        self._memories = state.memories
        self._observer = observer
        self._by_id: dict[int, TorchValue] = {}
        self._bases: list[weakref.ref[Tensor]] = []  # of tensors that `_by_id` has and no value holds
        self._released = 0  # how many steps
        self._first_node = internals.next_node_number()

    def known(self, tensor: Tensor) -> TorchValue | None:
        return self._by_id.get(id(tensor))

    def of(self, tensor: Tensor, stack: Stack, is_tracked: bool = False) -> TorchValue:
        """Find the value that the tensor is now, adding steps for whatever happened to it unseen.

        `is_tracked` is for an op that autograd records: a result of `no_grad` then gets its stop.
        """
        value = self._by_id.get(id(tensor))
        if value is None or (self.unseen_calls.signs and self._is_from_unseen_call(tensor)):
            return self._meet(tensor, stack)
        live = value.live
        if live.epoch != live.memory.epoch:
            value = self._refresh(tensor, value, stack)
            live = value.live
        return self._stop(tensor, value, live.hidden_by) if is_tracked and live.hidden_by is not None else value

    def add(self, op: str, role: Role, inputs: list[TorchValue], stack: Stack) -> TorchStep:
        return self.log.add(op, role, inputs, stack, RECORDED)

    def produce(self, step: TorchStep, tensor: Tensor, is_bound: bool = True) -> TorchValue:
        """Add a tensor to a step's outputs. Unless `is_bound`, later ops still read it as the value that it was."""
        memory = self._memories.of_result(tensor)
        live = Live(tensor, memory)
        value = Value(step, live, False)
        for source in step.inputs:
            if source.derived:
                value.derived = True
            if source.live.from_gradient:
                live.from_gradient = True
        step.outputs.append(value)
        memory.readers.append(value)
        if type(tensor) is not Tensor:
            self.on_subclass(value, tensor)
        if is_bound:
            self._by_id[id(tensor)] = value
        return value

    def leaf(self, tensor: Tensor, role: Role, stack: Stack, origin: object = None) -> TorchValue:
        self._memories.of(tensor)
        step = self.log.add(role.capitalize(), role, [], stack)
        step.origin = origin
        value = self.produce(step, tensor)
        value.derived = origin is not None and self.older_than_exits is not None
        value.live.from_gradient = role is Role.GRADIENT
        return value

    def holder_of(self, tensor: Tensor) -> TorchHolder:
        holder = self.holders.get(id(tensor))
        if holder is None:
            holder = self.holders[id(tensor)] = Holder(tensor, isinstance(tensor, torch.nn.Parameter))
            self.log.holders.append(holder)
        return holder

    def hold(self, tensor: Tensor, value: TorchValue) -> TorchValue:
        """Make the value the tensor's newest version as a source of gradients."""
        holder = self.holder_of(tensor)
        if value.holder is not holder:
            if not holder.versions and self._memories.is_new(tensor):
                self.made_by[holder] = next(iter(value.live.memory.readers), value).step
            value.holder = holder
            value.derived = True
            holder.versions.append(value)
        if tensor.is_leaf:
            value.live.memory.holder = holder
            value.live.requires_grad = tensor.requires_grad
            value.live.hidden_by = None
            self.hooks[holder] = internals.gradient_hooks(tensor)
            if self.log.scope is not None or self.log.passes:  # training has begun, so this is no set-up
                self._state.keep_tensor(tensor)
            else:
                self._state.keep_if_old(tensor)
        return value

    def assign(self, tensor: Tensor, sources: list[TorchValue], stack: Stack, name: str = "assign") -> TorchValue:
        """Add a step by which the tensor has the sources' elements and none of their graph."""
        step = self.add(name, Role.ASSIGN, sources, stack)
        step.label = name
        return self.produce(step, tensor)

    def add_edit(self, edit: Edit, value: TorchValue) -> TorchStep:
        """Add a step for a write that was not recorded, such as an optimizer's, so that a finding can point at it."""
        step = self.add(edit.name, Role.OTHER, [value], edit.stack)
        self.produce(step, value.live.elements() if (own := value.live.original()) is None else own, is_bound=False)
        return step

    def mark_changed(self, tensor: Tensor) -> None:
        if (value := self.known(tensor)) is not None:
            value.live.data = value.live.stored()
            value.live.epoch = -1  # no memory has this one, so the next read refreshes the value

    def whole_of(self, view: Tensor) -> Tensor:
        """Return the tensor that an in-place op on this one really changes."""
        base = internals.base_of(view)
        if base is None:
            return view
        if id(base) not in self._by_id and base.grad_fn is not None and base.is_contiguous():
            # An op such as `linear` returns a view of a tensor that nobody else sees. Autograd now skips that view.
            for value in self._memories.of(base).readers[:1]:
                shown = value.live.stored() if (own := value.live.original()) is None else own
                if shown.numel() == base.numel() and shown.is_contiguous():
                    self._by_id[id(base)] = value
                    self._bases.append(self._watch(base))
                    self._observer.watch_results(value.step, [(value, base)])
        return base

    def adopt(self, op: str, tensors: Sequence[Tensor], stack: Stack, also: Iterable[TorchValue] = ()) -> TorchStep:
        """Add one step for a stretch of graph that was made unseen. Its inputs are where that graph meets the log."""
        slots: dict[TorchValue, int] = {}
        taps: list[Tap] = []
        nodes = list(dict.fromkeys(tensor.grad_fn for tensor in tensors if tensor.grad_fn is not None))
        seen = set(nodes)
        for node in nodes:
            self.has_old_graph |= internals.node_number(node) < self._first_node
            for position, edge in enumerate(node.next_functions):
                if edge[0] is None:
                    continue
                if (value := self._value_at(edge, stack)) is not None:
                    taps.append((node, position, slots.setdefault(value, len(slots))))
                elif edge[0] not in seen:
                    seen.add(edge[0])
                    nodes.append(edge[0])
        step = self.add(op, Role.OTHER, list(slots) or list(also), stack)
        self._observer.watch_results(step, [(self.produce(step, tensor), tensor) for tensor in tensors], taps)
        if not taps:
            step.call = Call(None, (), {}, blocked=tuple(range(len(step.inputs))))
        return step

    def loosen(self, value: TorchValue) -> None:
        """Keep a value's elements without its graph, and know its tensor only for as long as the code holds it."""
        live, tensor = value.live, value.live.tensor
        with internals.unseen():
            if live.data is None:
                live.data = tensor.detach()
                is_part = not live.memory.is_kept and tensor.untyped_storage().nbytes() > 2 * tensor.nbytes
                live.data = live.data.clone() if is_part else live.data
            self._memories.loosen(tensor)
        live.tensor, live.weak = None, self._watch(tensor)

    def _watch(self, tensor: Tensor) -> weakref.ref[Tensor]:
        return weakref.ref(tensor, partial(self._forget, id(tensor)))

    def _forget(self, key: int, _: object) -> None:
        """Drop a tensor that is being freed, since the next one may get its id."""
        self._by_id.pop(key, None)
        if self.older_than_exits is not None:
            self.older_than_exits.discard(key)

    def release(self) -> None:
        """Let go of the user's tensors and their graphs, newest first, and keep the elements."""
        self._by_id, self._bases = {}, []
        steps, self._released = self.log.steps[self._released :], len(self.log.steps)
        for step in reversed(steps):
            for value in step.outputs:
                live = value.live
                if live.data is None and live.array is None:
                    live.data = live.tensor.detach()
                live.tensor = live.weak = None
                del live.memory

    def _value_at(self, edge: tuple[Any, int], stack: Stack) -> TorchValue | None:
        leaf = internals.leaf_of(edge[0])
        if leaf is None:
            return self._observer.result_at(edge)
        return self.known(leaf) or self.of(leaf, stack)

    def _is_from_unseen_call(self, tensor: Tensor) -> bool:
        """Say whether a custom Function returned the tensor unseen. Its value so far is of an op inside `forward`."""
        node = tensor.grad_fn
        has_no_step = node is not None and self._observer.result_at((node, tensor.output_nr)) is None
        return has_no_step and self.unseen_calls.note_result(tensor)

    def _meet(self, tensor: Tensor, stack: Stack) -> TorchValue:
        """Add a step for a tensor that no recorded op made."""
        memory = self._memories.of(tensor)
        if (node := tensor.grad_fn) is not None:
            is_old = internals.node_number(node) < self._first_node
            is_unseen_call = not is_old and self.unseen_calls.note_result(tensor)
            op = node.name().rpartition(":")[2].rstrip("0123456789").removesuffix("Backward")
            step = self.adopt(op.lower() if op[1:].islower() and not is_unseen_call else op, [tensor], stack)
            step.label = EARLIER if is_old else ""
            if not is_old and not is_unseen_call:
                self._run.note_unchecked(_RAN_UNSEEN)
            return step.outputs[0]
        if tensor.requires_grad or (type(tensor) is not torch.Tensor and isinstance(tensor, torch.nn.Parameter)):
            return self.hold(tensor, self.leaf(tensor, Role.STATE, stack))
        alias = None if memory.is_kept else _alias_in(tensor, memory.readers)
        if alias is not None and alias.derived:  # re-wrapped where no mode could see it
            step = self.add("alias", Role.MOVE if not alias.live.requires_grad else Role.STOP, [alias], stack)
            return self.produce(step, tensor)
        # No hook sees torch.from_numpy or torch.Tensor(...), so their results look like data from before the run.
        may_be_new = self.older_than_exits is not None and id(tensor) not in self.older_than_exits
        return self.leaf(tensor, Role.INPUT, stack, origin=_UNKNOWN_ARRAY if may_be_new else None)

    def _refresh(self, tensor: Tensor, old: TorchValue, stack: Stack) -> TorchValue:
        """Add a step for a tensor whose memory has been written to since it became the `old` value."""
        memory = self._memories.of(tensor)
        writer = memory.writer
        written_at = memory.stack if memory.epoch else stack
        writers = [writer] if writer is not None and writer.derived else []
        if old.holder is not None and tensor.is_leaf:
            if not writers or all(holder is old.holder for holder in holders_near(writers[0])):
                return self.hold(tensor, self.leaf(tensor, Role.STATE, written_at))
            return self.hold(tensor, self.assign(tensor, writers, written_at))
        base = internals.base_of(tensor)
        if base is not None and id(base) in self._by_id and base.dtype == tensor.dtype:
            step = self.add("view", Role.MOVE, [self.of(base, stack)], old.step.stack)
            step.call = Call(Window.of(tensor, base), [Slot(0)], {})
            value = self.produce(step, tensor)
            value.live.hidden_by = step.inputs[0].live.hidden_by or old.live.hidden_by
            self._observer.attach(step, edges_of([(0, base)]), [(value, tensor)], 0)
            return value
        if tensor.requires_grad:
            step = self.add(UNSEEN_EDIT, Role.OTHER, [old, *writers], written_at)
            step.call = Call(torch.clone, [Slot(0)], {}, blocked=(1,))
            self._observer.watch_unchanged(step, tensor)
            return self.produce(step, tensor)
        if writers or (old.derived and not old.live.from_gradient):
            return self.assign(tensor, [*writers, old], written_at)
        return self.leaf(tensor, Role.GRADIENT if old.live.from_gradient else Role.STATE, written_at)

    def _stop(self, tensor: Tensor, value: TorchValue, region: Region) -> TorchValue:
        """Add the stop of a region such as `no_grad`, at the point where one of its results is used outside."""
        step = self.add(region.op, Role.STOP, [value], region.stack or value.step.stack)
        step.label, step.scope = region.label, region.scope
        return self.produce(step, tensor)


def _alias_in(tensor: Tensor, readers: list[TorchValue]) -> TorchValue | None:
    return next((value for value in reversed(readers) if value.live.stored().numel() == tensor.numel()), None)


def holders_near(value: TorchValue) -> Iterator[TorchHolder]:
    """Yield the holders that a value was computed from, as far as they are only a few steps away."""
    return (each.holder for each in islice(ancestry([value]), _NEARBY) if each.holder is not None)
