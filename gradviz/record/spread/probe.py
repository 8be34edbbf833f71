"""One loss, made ready for the derivative: its labels, its entries, and the element at which to seed."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from functools import cache, cached_property

import numpy as np

from gradviz.record.finish import Finished
from gradviz.record.spread.graph import Graph, Shape, squeezed
from gradviz.record.spread.layouts import Layout, agreeing, layouts_of
from gradviz.record.spread.shortcuts import Shortcuts
from gradviz.record.spread.sweep import NOISE, Bounds, Sweep, Trail
from gradviz.trace.losses import Loss
from gradviz.trace.roles import Role
from gradviz.trace.stats import Array

MAP_OUTPUTS, MAP_INPUTS = 6, 12


class Probe:
    def __init__(self, finished: Finished, backward: int, loss: Loss) -> None:
        self.backward = backward
        self.loss = loss
        self.graph = Graph(finished.trace, finished.steps, loss.prediction)
        self.layouts: list[Layout] = []
        self._finished = finished
        self._elements = cache(self._read)

    @property
    def has_sequences(self) -> bool:
        return any(layout.shift is not None for layout in self.layouts)

    def is_needed(self) -> bool:
        """Find the entries and their layouts. Say whether the graph's form leaves room for a fault."""
        graph, target = self.graph, self.loss.target
        value = graph.trace.tensors[graph.prediction].value
        if value is None or not value.is_finite or graph.size(target) < 2 or self._class_axes is None:
            return False
        frames = self._frames()

        def is_batch(tensor: int) -> bool:
            read = lambda: (self._elements(target), self._elements(tensor))  # noqa: E731
            found = layouts_of(tensor, graph.shape(tensor), frames, read)
            self.layouts += found
            return bool(found)

        graph.connect(is_batch, self.is_reshaped)
        largest = max(map(graph.size, graph.entries), default=0)
        self.layouts = agreeing(self.layouts, [entry for entry in graph.entries if graph.size(entry) == largest])
        if not self.layouts or not (self.has_sequences or all(each.inputs.rows > 1 for each in self.layouts)):
            return False
        return self.has_sequences or not self._shortcuts.is_all_local()

    def is_reshaped(self, before: int, after: int) -> bool:
        """Say whether two tensors hold the same elements in the same order."""
        if self.graph.size(before) != self.graph.size(after):
            return False
        return bool(np.array_equal(self._elements(before).ravel(), self._elements(after).ravel()))

    @cached_property
    def label(self) -> int:
        """The label whose output is seeded, counted through all labels.

        It has positions on both sides, and a reshape in place of a transpose would not leave it in its row by chance.
        """
        layout = max(self.layouts, key=lambda each: (each.shift is not None, bool(each.shift)))
        axes = layout.labels
        if axes.time is None and len(axes.shape) > 1:
            axes = replace(axes, time=1 - axes.batch)
        rows, length = axes.rows, 1 if axes.time is None else axes.shape[axes.time]
        examples, positions = np.nonzero(np.ones((rows, length)) if layout.telling is None else layout.telling)
        moved = [divmod(examples * length + positions, rows)[::-1], divmod(positions * rows + examples, length)]
        stays = sum((row == examples) | (position == positions) for row, position in moved)
        distances = abs(examples - 2 * rows // 3) + abs(positions - length // 3)
        best = np.lexsort(np.stack([distances, np.asarray(stays), positions == 0]))[0]
        near = int(np.ravel_multi_index([each // 3 for each in axes.shape], axes.shape))
        return axes.element_at(int(examples[best]), int(positions[best]), near)

    @cached_property
    def squares(self) -> dict[int, Array]:
        """The squares of the seeded output's gradient, for each entry that has one.

        Until `trail` has run, they lack the branches that reach no further place.
        """
        return self._sweep.run(self._output_of(self.label), left_out=self._shortcuts.local_branches())

    def trail(self, bounds: Bounds) -> Trail:
        """Take the whole derivative, and note where it keeps within the bounds."""
        trail = Trail(bounds)
        self.squares = self._sweep.run(self._output_of(self.label), trail)
        return trail

    def grids(self, layout: Layout, places: Iterable[tuple[int, int]]) -> list[Array]:
        """For the output at each example and position, the squares of its gradient by example and position."""
        outputs = (self._output_of(layout.labels.element_at(*place, self.label)) for place in places)
        nothing = np.zeros(layout.inputs.shape)
        return [layout.inputs.arranged(self._sweep.run(each).get(layout.entry, nothing)).sum(2) for each in outputs]

    @cached_property
    def _sweep(self) -> Sweep:
        return Sweep(self._finished, self.graph, {layout.inputs.rows for layout in self.layouts} - {1})

    @cached_property
    def _shortcuts(self) -> Shortcuts:
        axes = [layout.inputs for layout in self.layouts]
        lengths = {each.shape[axis] for each in axes for axis in (each.batch, each.time) if axis is not None}
        return Shortcuts(self.graph, self._sweep, lengths)

    @cached_property
    def _class_axes(self) -> list[int] | None:
        """The axes of the prediction of which one is not the labels'. None if the two do not line up."""
        made, wanted = (squeezed(self.graph.shape(each)) for each in (self.loss.prediction, self.loss.target))
        axes = [axis for axis in range(len(made)) if made[:axis] + made[axis + 1 :] == wanted]
        if not axes and made != wanted and np.prod(made[:-1]) == np.prod(wanted):  # only one of them was flattened
            axes = [len(made) - 1]
        return axes if axes or made == wanted else None

    def _output_of(self, label: int) -> tuple[int, ...]:
        """The element of the prediction that belongs to a label. It is the diagonal where axes can be confused."""
        shape = self.graph.shape(self.loss.prediction)
        made, axes = squeezed(shape), self._class_axes
        if axes:
            index = list(map(int, np.unravel_index(label, made[: axes[0]] + made[axes[0] + 1 :])))
            index.insert(axes[0], index[axes[0]] if len(axes) > 1 else 0)
            label = int(np.ravel_multi_index(index, made))
        return tuple(map(int, np.unravel_index(label, shape)))

    def _frames(self) -> list[Shape]:
        """List the shapes that the labels have had, with their elements in the order that the loss got."""
        graph, tensor = self.graph, self.loss.target
        classes = graph.shape(tensor)[-1:] if graph.trace.producer(tensor).role is Role.ONE_HOT else ()
        frames = [graph.shape(tensor)]
        if classes:
            tensor = graph.trace.producer(tensor).inputs[0]
        while (node := graph.trace.producer(tensor)).role in (Role.MOVE, Role.CAST) and node.inputs:
            if not self.is_reshaped(node.inputs[0], tensor):
                break
            tensor = node.inputs[0]
            frames.append(graph.shape(tensor) + classes)
        return frames

    def _read(self, tensor: int) -> Array:
        trace, node = self.graph.trace, self.graph.trace.producer(tensor)
        value = self._finished.steps[node.index].outputs[node.outputs.index(tensor)]
        self._finished.answers.keeper.recall.bring_back_in_turn([value])
        array = self._finished.answers.measures(trace).elements(value)
        return np.zeros(self.graph.shape(tensor)) if array is None else array


def shares(squares: Array) -> tuple[float, ...]:
    """Make a row of the map: the first few norms, each as a share of the whole."""
    norms = np.sqrt(squares[:MAP_INPUTS] / (squares.sum() or 1.0))
    return tuple(float(f"{norm:.2g}") if norm > NOISE else 0.0 for norm in norms)
