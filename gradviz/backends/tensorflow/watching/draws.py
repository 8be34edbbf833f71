"""The numbers that a step's stateful random ops drew. Their streams cannot be wound back, so the numbers are kept."""

from __future__ import annotations

import weakref
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

from gradviz.backends.tensorflow import internals, state
from gradviz.backends.tensorflow.log_types import TfTensor
from gradviz.backends.tensorflow.vocabulary import kind_of
from gradviz.backends.tensorflow.watching.calls import GraphCall
from gradviz.backends.tensorflow.watching.outlets import read_outlet, write_outlet
from gradviz.backends.tensorflow.watching.tracing import Tracing
from gradviz.record.cpython.patches import Patches

_MOST_ELEMENTS = 1 << 16  # of one draw; to keep larger ones would cost memory and time at every step
_MOST_DRAWS = 256


@dataclass(frozen=True, slots=True)
class _DrawTap:
    op: str
    dtype: Any


class Draws:
    """Keeps the draws of one step, and gives them to its replay."""

    def __init__(self, tracing: Tracing) -> None:
        self._tracing = tracing
        self._kept: list[tuple[str, TfTensor]] = []  # in order, each with its op
        self._tapped: weakref.WeakKeyDictionary[Any, set[str]] = weakref.WeakKeyDictionary()  # ops' names, by graph
        self.lost = ""  # the first op whose numbers were not kept

    def install(self, patches: Patches) -> None:
        for op, hook in internals.DRAW.items():
            patches.wrap(*hook, partial(self._draw, op))

    def tap_graph(self) -> None:
        """Give an outlet to each random op so far of the graph that is being traced, if it runs once in a call.

        Only a graph with a pass gets any. XLA gets none, since they would keep it from fusing the draws.
        """
        graph = tf.compat.v1.get_default_graph()
        if not self._tracing.is_in_outermost_graph or internals.is_for_xla(graph):
            return
        tapped = self._tapped.setdefault(graph, set())
        for op in graph.get_operations():
            if kind_of(op.type).has_seed and len(op.outputs) == 1 and op.name not in tapped:
                tapped.add(op.name)
                drawn = tf.reshape(op.outputs[0], [-1])
                head = tf.gather(drawn, tf.range(tf.minimum(tf.size(drawn), _MOST_ELEMENTS + 1)))  # a slice holds all
                empty = np.zeros(0, drawn.dtype.as_numpy_dtype)
                write_outlet(self._tracing.outlet(_DrawTap(op.type, drawn.dtype), empty, shape=[None]), head)

    def note_call(self, call: GraphCall) -> None:
        """Keep what a graph has just drawn."""
        outlets = call.outlets(_DrawTap)
        if len(outlets) < len(call.random_ops):
            self.lost = self.lost or call.random_ops[0]
        for tap, outlet in outlets:
            self._keep(tap.op, read_outlet(outlet, tap.dtype))

    def clear(self) -> None:
        self._kept, self.lost = [], ""

    def for_replay(self) -> Callable[[Patches], None] | None:
        """Make the function that lets a check's random ops give the step's numbers again. None if none were kept."""
        kept = self._kept

        def install(patches: Patches) -> None:
            waiting: dict[tuple[str, int], deque[TfTensor]] = defaultdict(deque)
            for op, numbers in kept:
                waiting[op, internals.element_count(numbers)].append(numbers)

            def draw_of(original: Any, streams: Any, op: str, *args: Any) -> Any:
                draw = original(streams, op, *args)
                fresh = draw()[0]
                if not (same := waiting[op, internals.element_count(fresh)]) or same[0].dtype != fresh.dtype:
                    return draw
                inputs = [same.popleft(), internals.plain_constant(np.array(internals.shape_of(fresh), np.int32))]
                attrs = ("T", internals.dtype_number(fresh), "Tshape", internals.dtype_number(inputs[1]))
                return lambda: internals.run_op("Reshape", 1, inputs, attrs)

            patches.wrap(state.Streams, "draw_of", draw_of)

        return install if kept else None

    def _draw(self, op: str, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        drawn = original(*args, **kwargs)
        if tf.executing_eagerly():
            self._keep(op, drawn)
        return drawn

    def _keep(self, op: str, drawn: Any) -> None:
        if internals.element_count(drawn) <= _MOST_ELEMENTS and len(self._kept) < _MOST_DRAWS:
            self._kept.append((op, drawn))
        else:
            self.lost = self.lost or op
