"""One pass as a graph: what feeds its loss, what stops the gradient on each edge, and each tensor's main path."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property

from gradviz.trace.model import BackwardPass, Edge, Link, Node, Trace
from gradviz.trace.roles import Role
from gradviz.trace.stats import Stats


class Block(Enum):
    STOP = auto()
    NO_DERIVATIVE = auto()
    EXIT = auto()
    OFF_TAPE = auto()
    ZERO = auto()  # the op's derivative is zero here
    CANCEL = auto()  # the gradients of a tensor's consumers sum to zero


CUTS = frozenset({Block.STOP, Block.NO_DERIVATIVE, Block.EXIT, Block.OFF_TAPE})
_SHAPE = Role.SHAPE  # an enumeration is slow to ask in a sweep
_EXITS = frozenset({Role.EXIT, Role.HOST_CALL, Role.ASSIGN})

# The main path has the fewest cuts. Among equals, it is the one whose cut looks least like a side branch.
_CUT, _ZERO, _EDGE = 1000.0, 400.0, 1e-4
_SIDE_BRANCH = {Role.CUSTOM: 300.0, Role.COMPARE: 200.0, Role.ASSIGN: 100.0, Role.ARGMAX: 50.0, Role.EXIT: 20.0}
_LIBRARY_STOP, _SHARED_WITH_HEALTHY, _NAMED_LIKE_A_TARGET, _INFERRED = 300.0, 80.0, 40.0, 30.0
_FEEDS_NO_LAYER = 60.0
_TARGET_WORDS = re.compile(r"target|label|teacher|true|next", re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class Hop:
    """One step of a path: into a node by a slot, and out by a tensor."""

    node: Node
    slot: int
    output: int
    block: Block | None


@dataclass(frozen=True, slots=True)
class Barrier:
    """A place on a path where the gradient ends. A run of ops off the tape is one barrier of several hops."""

    block: Block
    node: Node
    slot: int
    output: int  # the tensor at which the gradient arrives
    behind: Barrier | None  # the next one toward the loss


class Flow:
    def __init__(self, trace: Trace, backward: BackwardPass, roots: Iterable[int] | None = None) -> None:
        self.trace = trace
        self.backward = backward
        self.roots = tuple(backward.roots if roots is None else roots)
        nodes, tensors, entered, todo = trace.nodes, trace.tensors, set[int](), list(self.roots)
        for tensor in todo:  # which grows meanwhile
            index = tensors[tensor].producer
            if index not in entered:
                entered.add(index)
                if (node := nodes[index]).role is not _SHAPE:
                    todo += node.inputs
        self.feeding = set(todo)  # the tensors that the roots depend on
        self.nodes = [nodes[index] for index in sorted(entered)]

    @cached_property
    def consumers(self) -> dict[int, list[Edge]]:
        consumers: dict[int, list[Edge]] = {}
        for node in self.nodes:
            for slot, tensor in enumerate(() if node.role is Role.SHAPE else node.inputs):
                consumers.setdefault(tensor, []).append((node.index, slot))
        return consumers

    def descendants(self, names: Iterable[str]) -> set[int]:
        """The feeding tensors that depend on any of these parameters."""
        wanted, tensors, found = set(names), self.trace.tensors, set[int]()
        for node in self.nodes:
            if not found.isdisjoint(node.inputs) and node.role is not _SHAPE:
                found.update(node.outputs)
                continue
            for tensor in node.outputs:
                if tensors[tensor].parameter in wanted:
                    found.add(tensor)
        return found

    def parameters_behind(self, tensors: Iterable[int]) -> set[str]:
        behind = Flow(self.trace, self.backward, tensors).feeding
        return {name for tensor in behind if (name := self.trace.tensors[tensor].parameter) is not None}

    def arrived(self, node: Node) -> Stats | None:
        """The largest gradient on any of the node's outputs."""
        arrivals = (self.backward.arrived.get(tensor) for tensor in node.outputs)
        return max(filter(None, arrivals), key=lambda stats: (not stats.is_finite, stats.norm), default=None)

    def block(self, node: Node, slot: int, output: int) -> Block | None:
        """What, if anything, keeps the gradient at `output` from getting to this input."""
        trace, toggles = self.trace, self.trace.toggles
        tensor = trace.tensors[node.inputs[slot]]
        if node.id in toggles.through:
            return None
        if node.link is not None:
            return Block.OFF_TAPE if node.link is Link.EARLIER else None
        if not tensor.differentiable:  # a run of integer ops is one boundary, born where the floats end
            return Block.NO_DERIVATIVE if tensor.parameter and not trace.nodes[tensor.producer].inputs else None
        producer = trace.nodes[tensor.producer]
        if node.role in _EXITS:  # writing to part of a variable does not cut what the rest had lost already
            return None if node.role is producer.role is Role.ASSIGN else Block.EXIT
        if node.id in toggles.stop or (node.role is Role.STOP and node.id not in toggles.release):
            return Block.STOP
        is_overruled = producer.rule == node.index and node.inputs[slot] not in self.backward.arrived
        if not trace.tensors[output].differentiable or is_overruled:
            return Block.NO_DERIVATIVE
        if self.backward.tape not in node.tapes:
            return Block.OFF_TAPE
        if (node.index, slot) not in self.backward.left:
            return Block.NO_DERIVATIVE if slot in node.blocked else None
        left = self.backward.left[node.index, slot]
        if left is None:
            return Block.NO_DERIVATIVE
        arrived = self.backward.arrived.get(output)
        return Block.ZERO if left.is_zero and arrived is not None and not arrived.is_zero else None

    def cancels(self, tensor: int) -> bool:
        arrived = self.backward.arrived.get(tensor)
        if arrived is None or not arrived.is_zero:
            return False
        shares = (self.backward.left.get(edge) for edge in self.consumers.get(tensor, ()))
        return any(share is not None and not share.is_zero for share in shares)

    @cached_property
    def _main(self) -> tuple[dict[int, float], dict[int, Hop], dict[int, Barrier | None]]:
        """One sweep against the order of execution gives every tensor's cheapest path to the loss."""
        flowing = (name for name, stats in self.backward.gradients.items() if stats and not stats.is_zero)
        healthy = self.descendants(flowing)
        weights = self._weights(healthy)
        feeds_layer: set[int] = set()  # a prediction goes on through trained layers, and a target does not
        costs = dict.fromkeys(self.roots, 0.0)
        hops: dict[int, Hop] = {}
        barriers: dict[int, Barrier | None] = {}
        for node in reversed(self.nodes):
            for output in node.outputs:
                if output not in costs:
                    continue
                barriers[output] = self._first_barrier(output, hops.get(output), barriers)
                onward = hops.get(output)
                if onward and (onward.output in feeds_layer or not weights.isdisjoint(onward.node.inputs)):
                    feeds_layer.add(output)
                base = costs[output] + _EDGE + _ZERO * self.cancels(output) + _INFERRED * (node.link is Link.HOST_CODE)
                for slot, tensor in enumerate(() if node.role is Role.SHAPE else node.inputs):
                    block = self.block(node, slot, output)
                    goes_on = block is Block.OFF_TAPE and onward is not None and onward.block is Block.OFF_TAPE
                    cost = (
                        base
                        if block is None or goes_on
                        else base + _price(node, block, tensor in healthy, output in feeds_layer)
                    )
                    if cost < costs.get(tensor, float("inf")):
                        costs[tensor], hops[tensor] = cost, Hop(node, slot, output, block)
        return costs, hops, barriers

    def _weights(self, among: set[int]) -> set[int]:
        """Parameters, and their reads."""
        weights = {tensor for tensor in among if self.trace.tensors[tensor].parameter}
        reads = (node for node in self.nodes if node.role is Role.READ and not weights.isdisjoint(node.inputs))
        return weights | {tensor for node in reads for tensor in node.outputs}

    def _first_barrier(self, tensor: int, hop: Hop | None, barriers: dict[int, Barrier | None]) -> Barrier | None:
        barrier = barriers[hop.output] if hop is not None else None
        if hop is not None and hop.block is not None:
            if (
                hop.block is Block.OFF_TAPE
                and barrier
                and barrier.block is hop.block
                and barrier.node.inputs[barrier.slot] == hop.output
            ):
                barrier = Barrier(hop.block, hop.node, hop.slot, barrier.output, barrier.behind)
            else:
                barrier = Barrier(hop.block, hop.node, hop.slot, hop.output, barrier)
        producer = self.trace.producer(tensor)
        if not producer.inputs and producer.id in self.trace.toggles.stop:
            return Barrier(Block.STOP, producer, 0, tensor, barrier)
        return Barrier(Block.CANCEL, producer, 0, tensor, barrier) if self.cancels(tensor) else barrier

    def main_tensor(self, tensors: Iterable[int]) -> int | None:
        """Of a parameter's values, the one with the clearest way to the loss."""
        costs = self._main[0]
        return min((tensor for tensor in tensors if tensor in costs), key=costs.__getitem__, default=None)

    def barriers(self, tensor: int) -> list[Barrier]:
        """Those on the tensor's main path, the one that the gradient meets first coming first."""
        found, barrier = [], self._main[2].get(tensor)
        while barrier is not None:
            found.append(barrier)
            barrier = barrier.behind
        return found[::-1]

    def path(self, tensor: int) -> Iterator[Hop]:
        hops = self._main[1]
        while tensor in hops:
            yield hops[tensor]
            tensor = hops[tensor].output

    def nodes_between(self, tensors: Iterable[int], last: int) -> set[int]:
        """The nodes on the main paths from these tensors, as far as the node of this index."""
        nodes: set[int] = set()
        for tensor in tensors:
            nodes.add(self.trace.tensors[tensor].producer)
            for hop in self.path(tensor):
                if hop.node.index > last or hop.node.index in nodes:
                    break
                nodes.add(hop.node.index)
        return nodes


def _price(node: Node, block: Block, is_shared: bool, feeds_layer: bool) -> float:
    if block is Block.ZERO:
        return _ZERO
    source = node.stack.source
    return (
        _CUT
        + _SIDE_BRANCH.get(node.role, 0.0)
        + _LIBRARY_STOP * (node.role is Role.STOP and bool(node.label))
        + _FEEDS_NO_LAYER * (not feeds_layer)
        + _SHARED_WITH_HEALTHY * is_shared
        + _NAMED_LIKE_A_TARGET * bool(source and _TARGET_WORDS.search(source.code.partition("=")[0]))
    )
