"""Which value of the log a tensor is just now: it may be new, overwritten, stopped, or made unseen."""

from __future__ import annotations

import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

from gradviz.backends.paddle import internals
from gradviz.backends.paddle.backward.observer import Observer
from gradviz.backends.paddle.forward.boundaries import Boundary
from gradviz.backends.paddle.forward.calls import Call, Slot
from gradviz.backends.paddle.internals import Tensor
from gradviz.backends.paddle.log_types import LiveHolder, LiveLog, LiveStep, LiveValue
from gradviz.backends.paddle.measure import RECORDED, Live, dtype_name, to_tensor
from gradviz.backends.paddle.state import State
from gradviz.backends.paddle.vocabulary import REBINDING
from gradviz.record.log import Holder, Log, Value, ancestry
from gradviz.record.source.frames import Stacks
from gradviz.trace.roles import Role
from gradviz.trace.source import Stack

UNSEEN_EDIT = "edit outside autograd"
_NEARBY = 64  # values; enough for a hand-written update with momentum, without walking the whole graph


@dataclass(frozen=True, slots=True)
class Write:
    stack: Stack
    value: LiveValue | None = None  # what was written; None where nothing was recorded
    is_update: bool = False


@dataclass(slots=True)
class _NodeWatch:
    """A hook that does nothing. It is freed with its node, whose address the next one may get."""

    by_node: dict[int, list[LiveValue]]
    address: int

    def __call__(self, gradient: Tensor) -> None:
        pass

    def __del__(self) -> None:
        self.by_node.pop(self.address, None)


class Values:
    def __init__(self, stacks: Stacks, state: State, observer: Observer, in_sight: Callable[[], list[Any]]) -> None:
        self.log: LiveLog = Log(stacks, Live.original)
        self.holders: dict[int, LiveHolder] = {}  # by the tensor's id, as are the next two
        self.flags: dict[int, tuple[Any, Boundary]] = {}  # where the run set `stop_gradient`
        self.unused: dict[int, Any] = {}  # parameters that the run has made and not yet used: edits are set-up
        self.writes: dict[int, list[Write]] = defaultdict(list)  # by storage
        self.has_exits = False
        self._state = state
        self._observer = observer
        self._in_sight = in_sight
        self._by_id: dict[int, LiveValue] = {}
        self._by_node: dict[int, list[LiveValue]] = {}
        self._nodes: list[Any] = []  # so that no node's address is used twice
        self._is_loose = False
        self.id_tables: list[set[int]] = []  # of others, from which a tensor that is freed must go

    def known(self, tensor: Tensor) -> LiveValue | None:
        return self._by_id.get(id(tensor))

    def of(self, tensor: Tensor, stack: Stack, is_tracked: bool = False) -> LiveValue:
        """Give the value that an op would read from the tensor now.

        `is_tracked` is for an op that autograd records: a value that a boundary hides then gets its stop.
        """
        value = self._by_id.get(id(tensor))
        if value is None:
            value = self._meet(tensor, stack)
        elif self.is_overwritten(value):
            value = self._refresh(tensor, value)
        boundary = self.flags[id(tensor)][1] if id(tensor) in self.flags else value.live.hidden_by
        if not is_tracked or boundary is None or value.step.origin is boundary:
            return value
        is_update = boundary.op == "no_grad" and value.live.from_gradient
        step = self.add(REBINDING if is_update else boundary.op, Role.STOP, [value], boundary.stack or value.step.stack)
        step.label = boundary.label
        step.scope = boundary.scope
        step.origin = boundary
        return self.produce(step, tensor)

    def is_overwritten(self, value: LiveValue) -> bool:
        return value.live.epoch != len(self.writes.get(value.live.storage, ()))

    def add(self, op: str, role: Role, inputs: list[LiveValue], stack: Stack) -> LiveStep:
        return self.log.add(op, role, inputs, stack, RECORDED)

    def produce(self, step: LiveStep, tensor: Tensor, is_bound: bool = True) -> LiveValue:
        """Add the tensor to the step's outputs.

        It is not bound where an op wrote into a tensor that autograd still takes for the old one.
        """
        value = Value(step, Live.of(tensor), False)
        value.live.epoch = len(self.writes.get(value.live.storage, ()))
        if step.role is not Role.SHAPE:
            for source in step.inputs:
                value.derived |= source.derived
                value.live.from_gradient |= source.live.from_gradient
        step.outputs.append(value)
        if is_bound:
            self.bind(tensor, value)
            if value.live.requires_grad and (node := internals.graph_node(tensor)) is not None:
                if self._is_loose and not tensor.is_leaf:
                    internals.add_gradient_hook(tensor, _NodeWatch(self._by_node, node.node_ptr()))
                else:
                    self._nodes.append(node)
                siblings = self._by_node.get(node.node_ptr(), ())
                self._by_node[node.node_ptr()] = [*(v for v in siblings if v.step is step), value]
        return value

    def bind(self, tensor: Tensor, value: LiveValue) -> None:
        self._by_id[id(tensor)] = value

    def leaf(self, tensor: Tensor, role: Role, stack: Stack, origin: object = None) -> LiveValue:
        step = self.log.add(role.capitalize(), role, [], stack)
        step.origin = origin
        value = self.produce(step, tensor)
        value.derived = role is Role.GRADIENT or (origin is not None and self.has_exits)
        value.live.from_gradient = role is Role.GRADIENT
        return value

    def holder_of(self, tensor: Tensor) -> LiveHolder:
        if id(tensor) not in self.holders:
            self.holders[id(tensor)] = Holder(tensor, internals.is_parameter(tensor))
            self.log.holders.append(self.holders[id(tensor)])
        return self.holders[id(tensor)]

    def hold(self, tensor: Tensor, value: LiveValue) -> LiveValue:
        """Make the value the tensor's newest version as a source of gradients."""
        holder = self.holder_of(tensor)
        if value.holder is not holder:
            value.holder = holder
            value.derived = True
            holder.versions.append(value)
        if tensor.is_leaf:
            value.live.requires_grad = not tensor.stop_gradient or id(tensor) in self.flags
            value.live.hidden_by = None
            value.live.from_gradient = False
            self._state.keep_tensor(tensor, value.live)
        return value

    def keep(self, tensor: Tensor) -> None:
        """Save a tensor before an edit. What the run has made itself needs no restoring."""
        if id(tensor) not in self._by_id and id(tensor) not in self.unused:
            self._state.keep_tensor(tensor)

    def note_write(self, tensor: Tensor, write: Write) -> None:
        known = self.known(tensor)
        storages = {internals.storage_of(tensor)}
        if known is not None:
            storages.add(known.live.storage)
        for storage in storages:
            self.writes[storage].append(write)
        if write.value is not None:
            write.value.live.epoch = len(self.writes[write.value.live.storage])

    def assign(
        self, tensor: Tensor, sources: list[LiveValue], stack: Stack, op: str, label: str = "assign"
    ) -> LiveValue:
        """Log that the tensor has the sources' elements and none of their history."""
        step = self.add(op, Role.ASSIGN, sources, stack)
        step.label = label
        return self.produce(step, tensor)

    def adopt(self, op: str, tensors: Sequence[Tensor], stack: Stack, also: Iterable[LiveValue] = ()) -> LiveStep:
        """Add one step for a stretch of graph that no hook saw being made.

        Its inputs are where that graph meets the log.
        """
        ends = internals.ends_of_graph(tensors, self._by_node)
        met = dict.fromkeys(value for address in ends for value in self._by_node.get(address, ()))
        unknown = {address for address in ends if address not in self._by_node}
        if unknown:
            for leaf in (*(holder.live for holder in self.log.holders), *self._in_sight()):
                if internals.node_of(leaf) in unknown:
                    met[self.of(leaf, stack)] = None
        others = [value for value in also if value not in met]
        step = self.add(op, Role.OTHER, [*met, *others], stack)
        step.call = Call(None, blocked=tuple(range(len(met), len(step.inputs))) if met else ())
        for tensor in tensors:
            self.produce(step, tensor)
        self._observer.attach(step, (), tensors)
        return step

    def loosen(self, steps: Sequence[LiveStep]) -> None:
        """Know these steps' tensors, and all later nodes of the graph, only for as long as the code holds them."""
        self._is_loose = True
        for value in (value for step in steps for value in step.outputs if value.live.tensor is not None):
            live = value.live
            if value.step.role is Role.INPUT:
                self._state.loosen(live.tensor)
            live.tensor, live.weak = None, weakref.ref(live.tensor, partial(self._forget, id(live.tensor), value))

    def release(self) -> None:
        # Newest first, so that freeing one node never frees a long chain, which would recurse.
        for step in reversed(self.log.steps):
            for value in step.outputs:
                value.live.tensor = value.live.weak = None
        while self._nodes:
            self._nodes.pop()
        self._by_node.clear()
        self._by_id, self.flags, self.unused = {}, {}, {}

    def _forget(self, key: int, value: LiveValue, _: object) -> None:
        """Drop a tensor that is being freed, since the next one may get its id."""
        self._by_id.pop(key, None)
        for table in self.id_tables:
            table.discard(key)
        if value.step.role is Role.INPUT:
            self._state.forget(key, is_written=self.is_overwritten(value))

    def _meet(self, tensor: Tensor, stack: Stack) -> LiveValue:
        self.unused.pop(id(tensor), None)
        if not tensor.is_leaf:
            if tensor.stop_gradient:  # only the attribute leaves a tensor its graph
                self.flags.setdefault(id(tensor), (tensor, Boundary("stop_gradient", None)))
            step = self.adopt(internals.graph_node(tensor).name().removesuffix("GradNode").lower(), [tensor], stack)
            step.label = "computed unseen"
            # `create_parameter(...) * 0.1` has lost its leaf, and is what the user takes for the parameter.
            is_orphan = not step.inputs and not tensor.stop_gradient
            return self.hold(tensor, step.outputs[0]) if is_orphan else step.outputs[0]
        if not tensor.stop_gradient or internals.is_parameter(tensor) or id(tensor) in self.flags:
            return self.hold(tensor, self.leaf(tensor, Role.STATE, stack))
        value = self.leaf(tensor, Role.INPUT, stack)
        self._state.keep_tensor(tensor, value.live)
        return value

    def _refresh(self, tensor: Tensor, old: LiveValue) -> LiveValue:
        """Make a new value for a tensor that was written, but not by an op that autograd takes for its origin."""
        write = self.writes[old.live.storage][-1]
        writers = [write.value] if write.value is not None and write.value.derived else []
        if id(tensor) in self.holders and tensor.is_leaf:
            is_own = all(holder is self.holders[id(tensor)] for holder in holders_near(writers))
            if write.is_update or not writers or (is_own and not _may_come_from_host(writers[0])):
                return self.hold(tensor, self.leaf(tensor, Role.STATE, write.stack))
            if writers[0].step.role is Role.ASSIGN and writers[0].live.original() is tensor:
                self.bind(tensor, writers[0])
                return self.hold(tensor, writers[0])
            return self.hold(tensor, self.assign(tensor, writers, write.stack, writers[0].step.op))
        if not tensor.stop_gradient:
            step = self.add(UNSEEN_EDIT, Role.OTHER, [old, *writers], write.stack)
            step.call = Call(_with_elements, [Slot(0), Live.of(tensor).array], blocked=(1,))
            value = self.produce(step, tensor)
            self._observer.attach(step, [(0, tensor)], [tensor])
            return value
        if writers or (old.derived and not old.live.from_gradient):
            return self.assign(tensor, [*writers, old], write.stack, "assign")
        return self.leaf(tensor, Role.GRADIENT if old.live.from_gradient else Role.STATE, write.stack)


def holders_near(values: Iterable[LiveValue]) -> Iterator[LiveHolder]:
    """List the sources that are only a few ops away."""
    return (each.holder for each in islice(ancestry(values), _NEARBY) if each.holder is not None)


def _may_come_from_host(written: LiveValue) -> bool:
    return written.step.role is Role.ASSIGN and any(value.step.role is Role.CONSTANT for value in written.step.inputs)


def _with_elements(tensor: Tensor, array: Any) -> Any:
    result = tensor.clone()
    result.set_value(to_tensor(array, dtype_name(tensor), tensor.place))
    return result
