"""The derivative of one output by the entries. The backend takes it one op at a time, and for no weight."""

from __future__ import annotations

from collections.abc import Callable, Collection, Container, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from gradviz.record.finish import Finished
from gradviz.record.spread.graph import ELEMENTWISE, Graph
from gradviz.trace.model import Edge, Node
from gradviz.trace.roles import Purpose, Role
from gradviz.trace.stats import Array

# Of a gradient's norm. A maximum that is subtracted, and cancels out, leaves rounding errors below this.
NOISE = 1e-5
REDUCTIONS = frozenset({Role.SUM, Role.MEAN, Role.NORM})
_MOST_OPS_TO_DIVISION = 8

# Given a gradient's squares, lists the axes along which it keeps to the part that the output may depend on.
Bounds = Callable[[Array], frozenset[int]]


def is_negligible(part: float, whole: float) -> bool:
    """Compare two sums of squares."""
    return part <= NOISE**2 * whole


def totals_along(squares: Array, axis: int) -> Array:
    totals: Array = squares.sum(axis=tuple(each for each in range(squares.ndim) if each != axis))
    return totals


@dataclass(slots=True)
class Trail:
    """Where a sweep's gradient kept within bounds, at each tensor and on each edge."""

    bounds: Bounds
    kept: dict[int, frozenset[int]] = field(default_factory=dict)  # by tensor
    weight: dict[int, float] = field(default_factory=dict)  # by tensor: the sum of its gradient's squares
    edges: dict[int, list[tuple[bool, float, Node]]] = field(default_factory=dict)  # by tensor: it strays, its weight

    def walk(self, entry: int, prediction: int) -> list[tuple[int, Node]]:
        """Follow the stray gradient from an entry to the op behind which it keeps within bounds.

        Gives each op on the way with the input through which the walk came.
        """
        walk, tensor = [], entry
        while tensor in self.edges:
            node = max(self.edges[tensor], key=lambda edge: edge[:2])[2]
            walk.append((tensor, node))
            stray = [each for each in node.outputs if self.weight.get(each) and not self.kept[each]]
            if not stray or prediction in node.outputs:
                break
            tensor = max(stray, key=self.weight.__getitem__)
        return walk


class Sweep:
    """Batch statistics are held fixed, since they are meant to join examples and positions."""

    def __init__(self, finished: Finished, graph: Graph, batch_sizes: Collection[int]) -> None:
        self._answers = finished.answers
        self._steps = finished.steps
        self._on_host = finished.answers.measures(finished.trace).seed_elements
        self._graph = graph
        self._batch_sizes = batch_sizes
        self._statistics = self._batch_statistics()
        self.fixed: set[int] = set()  # the tensors that are sure to hold batch statistics alone
        for node in graph.slots:
            given = graph.operands(node)
            is_sure = node in self._statistics and sum(each in batch_sizes for each in graph.shape(given[0])) == 1
            if is_sure or self.fixed.issuperset(given):
                self.fixed.update(node.outputs)

    def run(
        self, index: tuple[int, ...], trail: Trail | None = None, left_out: Container[Edge] = ()
    ) -> dict[int, Array]:
        """Seed one element of the prediction. Give the squares of the gradient of each entry that gets one."""
        graph = self._graph
        seed = np.zeros(graph.shape(graph.prediction), np.float32)
        seed[index] = 1.0
        totals = {graph.prediction: self._as_gradient(seed, graph.prediction)}
        for node in reversed(graph.slots):
            arriving = [totals.pop(tensor, None) for tensor in node.outputs]
            if all(gradient is None for gradient in arriving):
                continue
            for tensor, gradient in zip(node.outputs, arriving, strict=True):
                if trail and gradient is not None:
                    squares = self._squares(tensor, gradient)
                    trail.kept[tensor], trail.weight[tensor] = trail.bounds(squares), float(squares.sum())
            for tensor, gradient in self._leaving(node, arriving, left_out):
                totals[tensor] = totals[tensor] + gradient if tensor in totals else gradient
                if trail and (squares := self._squares(tensor, gradient)).any():
                    trail.edges.setdefault(tensor, []).append((not trail.bounds(squares), float(squares.sum()), node))
        found = {entry: self._squares(entry, totals[entry]) for entry in graph.entries if entry in totals}
        return {entry: squares for entry, squares in found.items() if 0 < squares.sum() < np.inf}

    def through(self, node: Node, seeds: Sequence[Array]) -> list[Array]:
        """Seed the outputs of one op. Give the squares of its operands' gradients."""
        tensors = self._graph.trace.tensors
        pairs = zip(seeds, node.outputs, strict=True)
        arriving = [self._as_gradient(seed, each) if tensors[each].differentiable else None for seed, each in pairs]
        return [self._squares(tensor, gradient) for tensor, gradient in self._leaving(node, arriving, ())]

    def _as_gradient(self, seed: Array, tensor: int) -> Any:
        node = self._graph.trace.producer(tensor)
        return self._answers.seed_from(seed, self._steps[node.index].outputs[node.outputs.index(tensor)])

    def _leaving(self, node: Node, arriving: Sequence[Any], left_out: Container[Edge]) -> Iterator[tuple[int, Any]]:
        graph = self._graph
        slots = [slot for slot in graph.slots[node] if node.inputs[slot] not in self.fixed]
        slots = [slot for slot in slots if (node.index, slot) not in left_out]
        operands = [node.inputs[slot] for slot in slots]
        floats = [slot for slot in slots if graph.trace.tensors[node.inputs[slot]].differentiable]
        if not slots:
            return
        if not floats:  # tokens have no gradient, so each is credited with the norm of that of its row of the table
            rows = self._squares(node.outputs[0], arriving[0]).reshape(*graph.shape(operands[0]), -1)
            yield operands[0], np.sqrt(rows.sum(axis=-1))
        elif node.role is Role.CUSTOM:  # its rule is the user's code, and need not show what the result depends on
            for output, gradient in zip(reversed(node.outputs), reversed(arriving), strict=True):
                results = [tensor for tensor in operands if graph.shape(tensor) == graph.shape(output)]
                if results and gradient is not None:
                    operands.remove(results[-1])
                    yield results[-1], gradient
        elif node.op in graph.trace.conventions.batch_statistics:
            if arriving[0] is not None and node.inputs[0] in operands:
                yield node.inputs[0], arriving[0]
        else:
            step = self._steps[node.index]
            self._answers.keeper.recall.bring_back_in_turn([*step.inputs, *step.outputs], at=step)
            leaving = self._answers.pull(step, floats, arriving)
            for slot, gradient in zip(floats, leaving, strict=True):
                if gradient is not None and not self._is_of_statistic(node, gradient):
                    yield node.inputs[slot], gradient

    def _squares(self, tensor: int, gradient: Any) -> Array:
        array = gradient if isinstance(gradient, np.ndarray) else self._on_host(gradient)
        assert array is not None
        wide = np.abs(array) if array.dtype.kind == "c" else array
        return np.square(wide.astype(np.float64)).reshape(self._graph.shape(tensor))

    def _is_of_statistic(self, node: Node, gradient: Any) -> bool:
        """Another axis may be as long as the batch, so the gradient itself must show that the op joins examples."""
        if node not in self._statistics:
            return False
        squares = self._squares(self._graph.operands(node)[0], gradient)
        axes = [axis for axis, length in enumerate(squares.shape) if length in self._batch_sizes]
        return all(np.count_nonzero(totals_along(squares, axis)) > 1 for axis in axes)

    def _batch_statistics(self) -> set[Node]:
        """Find the reductions over the batch that leave a value for each feature, or are a library's statistics.

        A total that only divides, with no mean beside it, is none: it is a softmax or a norm over the wrong axis.
        """
        graph, known = self._graph, self._graph.trace.conventions
        found = {node for node in graph.slots if any(reduces(graph, node, rows) for rows in self._batch_sizes)}
        named = {
            node
            for node in found
            if any(known.functions.get(frame._function) is Purpose.NORMALISATION for frame in node.stack.library_frames)
        }
        found = {node for node in found if graph.size(node.outputs[0]) > 1}
        totals = {node for node in found if node.role in (Role.SUM, Role.NORM) and self._divides(node)}
        totals.update(node for node in found if known.ops.get(node.op) is Purpose.LOG_SUM_EXP)
        centred = {graph.size(node.outputs[0]) for node in found - totals if node.role in REDUCTIONS}
        return named | {node for node in found if node not in totals or graph.size(node.outputs[0]) in centred}

    def _divides(self, total: Node) -> bool:
        graph, todo = self._graph, [total.outputs[0]]
        for tensor in todo:
            for node in graph.consumers.get(tensor, ()):
                if node.role in (Role.RSQRT, Role.LOG) or (node.role is Role.DIVIDE and tensor in node.inputs[1:]):
                    return True
                is_passed_on = node.role in ELEMENTWISE or node.role is Role.MOVE
                if is_passed_on and len(graph.slots[node]) == 1 and len(todo) < _MOST_OPS_TO_DIVISION:
                    todo.append(node.outputs[0])
        return False


def reduces(graph: Graph, node: Node, length: int) -> bool:
    """Say whether the op, by its shapes, makes one value out of an axis of this length."""
    if node.role not in REDUCTIONS and node.role is not Role.OTHER:
        return False
    tensors = graph.trace.tensors
    if sum(tensors[tensor].differentiable for tensor in node.inputs) != 1:
        return False
    given, made = graph.operands(node)[0], node.outputs[0]
    is_shorter = graph.shape(made).count(length) < graph.shape(given).count(length)
    return is_shorter and graph.size(made) * length <= graph.size(given)
