"""What a call of a traced graph is about to do with its variables and iterators, read from the graph."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from gradviz.backends.tensorflow import internals
from gradviz.backends.tensorflow.graphs.interpreter import all_ops, inner_graphs
from gradviz.backends.tensorflow.log_types import TfTensor, TfVariable
from gradviz.backends.tensorflow.vocabulary import draws_anew, kind_of
from gradviz.backends.tensorflow.watching.outlets import tap_of

FETCHES = frozenset({"IteratorGetNext", "IteratorGetNextSync", "IteratorGetNextAsOptional"})


@dataclass(frozen=True, slots=True)
class _Layout:
    """What a graph does with its inputs, by their positions."""

    written: list[int]
    fetched_from: dict[int, dict[str, Any]]  # iterators that it only fetches from, with their types and shapes
    outlets: list[int]
    random_ops: list[str]  # those that would draw other numbers op by op
    has_streams: bool  # some of them keep a stream of their own


_LAYOUTS: weakref.WeakKeyDictionary[Any, _Layout] = weakref.WeakKeyDictionary()


class GraphCall:
    """A call of a concrete function from eager code."""

    def __init__(self, function: Any, inputs: list[Any]) -> None:
        if function not in _LAYOUTS:
            _LAYOUTS[function] = _layout_of(function, inputs)
        layout = _LAYOUTS[function]
        self.function = function
        self.inputs = inputs
        self.fetched_from = layout.fetched_from
        self.random_ops = layout.random_ops
        self.has_streams = layout.has_streams
        self.written: list[TfVariable] = [each for at in layout.written for each in internals.variables_in(inputs[at])]
        self.weights = [variable for variable in self.written if variable.trainable]
        self._outlets = [inputs[at] for at in layout.outlets]

    def outlets(self, kind: type) -> list[tuple[Any, TfTensor]]:
        """List the taps of one kind, each with its outlet, in the order in which they were traced."""
        return [(tap, outlet) for outlet in self._outlets if isinstance(tap := tap_of(outlet), kind)]


def _layout_of(function: Any, inputs: list[Any]) -> _Layout:
    graph, every_op = function.graph, list(all_ops(function.graph))
    is_xla = internals.holds_xla(function, every_op)
    uses = {at: list(_uses_of(each)) for at, each in enumerate(graph.inputs) if each.dtype == tf.resource}
    return _Layout(
        written=[at for at, ops in uses.items() if any(kind_of(op.type).may_write for op in ops)],
        fetched_from={at: element_of(ops[0]) for at, ops in uses.items() if ops and {op.type for op in ops} <= FETCHES},
        outlets=[at for at in uses if tap_of(inputs[at]) is not None],
        random_ops=[op.type for op in every_op if draws_anew(op.type, is_xla)],
        has_streams=any(kind_of(op.type).has_seed for op in every_op),
    )


def element_of(fetch: Any) -> dict[str, Any]:
    """Give the types and shapes of what an op fetches, as the ops of datasets take them."""
    shapes = [tf.TensorShape(shape) for shape in fetch.get_attr("output_shapes")]
    return {"output_types": fetch.get_attr("output_types"), "output_shapes": shapes}


def _uses_of(handle: TfTensor) -> Iterator[Any]:
    """Yield the ops that take a handle, also inside the graphs to which it is passed on."""
    for op in handle.consumers():
        if op.type == "Identity":
            yield from _uses_of(op.outputs[0])
        elif graphs := inner_graphs(op):
            # Counted from the end, since a branch does not get the input that chooses it.
            places = [at - len(op.inputs) for at, each in enumerate(op.inputs) if each is handle]
            yield from (use for graph in graphs for at in places for use in _uses_of(graph.inputs[at]))
        else:
            yield op
