"""A tf.function that is traced while it is watched gets taps: ops that measure gradients, matrices and draws.

That trace is the function's own, and stays. A copy would read Python values anew, and start its seeded ops again, since
their state lies in the kernels of one trace.
"""

from __future__ import annotations

import re
import weakref
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from typing import Any

import tensorflow as tf

from gradviz.backends.tensorflow import internals
from gradviz.backends.tensorflow.forward.functions import only_works_as_graph
from gradviz.backends.tensorflow.graphs.interpreter import all_ops
from gradviz.backends.tensorflow.log_types import TfTensor
from gradviz.backends.tensorflow.watching.outlets import make_outlet, tap_of
from gradviz.record.cpython.patches import Patches
from gradviz.record.rehearsal.objects.contents import keep_mapping

_OF_ANOTHER_TRACE = re.compile(r"is out of scope and cannot be used here|cannot be accessed from here")

# Both outlive a watcher. The functions that were first traced while watched, each with those that it called then:
_CALLED_BY: weakref.WeakKeyDictionary[Any, weakref.WeakSet[Any]] = weakref.WeakKeyDictionary()
_IN_DOUBT: weakref.WeakSet[Any] = weakref.WeakSet()  # those of them that ran in a bad step, and may since be fixed


class Tracing:
    def __init__(self) -> None:
        self._running: list[Any] = []  # a function that eager code has called, and those being traced inside it
        self._in_step: weakref.WeakSet[Any] = weakref.WeakSet()
        self._in_closed = 0

    @property
    def may_tap(self) -> bool:
        """Whether a tap may be added here: not in a graph that is only built, nor one that TensorFlow will rewrite."""
        return bool(tf.executing_eagerly() or (self._running and not self._in_closed))

    @property
    def is_in_outermost_graph(self) -> bool:
        """Whether the ops that are being traced run exactly once in each call, outside any branch or loop."""
        return len(self._running) == 1 and not tf.compat.v1.get_default_graph().outer_graph.building_function

    def install(self, patches: Patches, while_tracing: Callable[[], AbstractContextManager[object]]) -> None:
        self._in_step.clear()
        patches.wrap(*internals.CALL_FUNCTION, self._call)
        patches.wrap(*internals.TRACE_FUNCTION, partial(self._trace, while_tracing))
        patches.wrap(*internals.VECTORISE, self._closed)

    def outlet(self, tap: object, initial: Any, shape: Any = None) -> TfTensor:
        """Give the graph that is being traced an outlet."""
        for function in self._running:
            internals.export_from_copy(function)  # a SavedModel cannot hold an outlet
        return make_outlet(tap, initial, shape)

    def doubt_traces(self) -> None:
        """Have the step's functions traced again at their next watched call, since the user may fix their code."""
        _IN_DOUBT.update(function for function in self._in_step if function in _CALLED_BY)

    def _closed(self, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Make the call without adding taps."""
        self._in_closed += 1
        try:
            return original(*args, **kwargs)
        finally:
            self._in_closed -= 1

    def _trace(self, while_tracing: Any, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        with while_tracing():
            return original(*args, **kwargs)

    def _call(self, original: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not self.may_tap or only_works_as_graph(function):
            return self._closed(original, function, *args, **kwargs)
        if not function.experimental_get_tracing_count():
            _CALLED_BY.setdefault(function, weakref.WeakSet())
        if self._running and self._running[-1] in _CALLED_BY:
            _CALLED_BY[self._running[-1]].add(function)
        self._running.append(function)
        try:
            if len(self._running) == 1:
                self._in_step.add(function)
                if function in _IN_DOUBT and not tf.config.functions_run_eagerly():
                    _trace_again(function, args, kwargs)
            return original(function, *args, **kwargs)
        finally:
            self._running.pop()


def _trace_again(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Replace a function's traces by one of today's code. If that is the same, they stay, with their random streams."""
    old = [_contents(trace) for trace in internals.traces_of(function)]
    with ExitStack() as going_back:
        for each in _with_those_called(function):
            going_back.callback(keep_mapping(vars(each)))
            internals.forget_traces(each)
        try:
            new = internals.own_trace(function, args, kwargs)
        except Exception as error:
            if not _OF_ANOTHER_TRACE.search(str(error)):  # else the code keeps a tensor of its first trace
                raise
        else:
            if _contents(new) not in old and not any(map(tf.is_symbolic_tensor, new.captured_inputs)):
                going_back.pop_all()
    _IN_DOUBT.discard(function)


def _with_those_called(function: Any) -> Iterable[Any]:
    found = [function]
    for each in found:
        found += [called for called in _CALLED_BY[each] if called in _CALLED_BY and called not in found]
    return found


def _contents(trace: Any) -> list[object]:
    """Describe what a trace computes, leaving out the names that TensorFlow numbers anew in each."""
    places = {op: place for place, op in enumerate(all_ops(trace.graph))}
    contents: list[object] = [id(each) for each in trace.graph.external_captures if tap_of(each) is None]
    for op in places:
        attrs = {name: value for name, value in op.node_def.attr.items() if not name.startswith("_")}
        plain = {name: value for name, value in attrs.items() if not value.func.name and not value.list.func}
        contents.append((op.type, [(places[each.op], each.value_index) for each in op.inputs], plain))
    return contents
