"""After a bad step the user fixes a line, which an old trace knows nothing of. So its functions are traced again."""

from __future__ import annotations

import re
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import tensorflow as tf

from gradviz.backends.tensorflow import internals
from gradviz.backends.tensorflow.graphs.interpreter import all_ops
from gradviz.backends.tensorflow.watching.outlets import tap_of
from gradviz.record.rehearsal.objects.contents import keep_mapping

_OF_ANOTHER_TRACE = re.compile(r"is out of scope and cannot be used here|cannot be accessed from here")

_IN_DOUBT: weakref.WeakSet[Any] = weakref.WeakSet()  # those that ran in a bad step; the next watcher may be another


class Retracing:
    """Replaces the traces of a bad step's functions at their next watched call, if their code has changed."""

    def __init__(self, without_taps: Callable[..., Any]) -> None:
        """`without_taps` calls a function so that what it traces gets no taps."""
        self._without_taps = without_taps
        self._in_step: weakref.WeakSet[Any] = weakref.WeakSet()
        self._going_back: ExitStack | None = None  # while a function is traced again: puts the old traces back
        self._set_aside: set[Any] = set()

    def begin_step(self) -> None:
        self._in_step.clear()

    def doubt_step(self) -> None:
        """Mark the functions that the step has called, since the user may now fix their code."""
        _IN_DOUBT.update(self._in_step)

    def before_outer_call(self, function: Any, trace: Callable[[], Any]) -> None:
        """Renew a function that eager code is about to call, if it is in doubt. `trace` gives that call's trace."""
        self._in_step.add(function)
        if function in _IN_DOUBT:
            self._renew(function, trace)
            _IN_DOUBT.discard(function)

    def before_any_call(self, function: Any) -> None:
        """Set aside the traces of a function that a new trace calls, since the fixed line may be in that one."""
        if self._going_back is not None and function not in self._set_aside:
            self._set_aside.add(function)
            self._going_back.callback(keep_mapping(vars(function)))
            internals.forget_traces(function)

    def _renew(self, function: Any, trace: Callable[[], Any]) -> None:
        """Trace today's code. If the graph is the same, the old traces stay, and with them their random streams."""
        traces = internals.traces_of(function)
        old = [_contents(each) for each in traces]
        has_taps = any(tap_of(captured) is not None for each in traces for captured in each.captured_inputs)
        # Only a trace without taps can equal an old one that has none. The one that stays gets them in any case.
        attempts = [trace] if has_taps else [lambda: self._without_taps(trace), trace]
        with ExitStack() as going_back:
            news = (self._traced_anew(function, attempt, going_back) for attempt in attempts)
            if all(new is not None and _contents(new) not in old for new in news):
                going_back.pop_all()

    def _traced_anew(self, function: Any, trace: Callable[[], Any], going_back: ExitStack) -> Any:
        """Make a trace that uses no older one. None if the code keeps a tensor of its first trace."""
        self._going_back = going_back
        try:
            self.before_any_call(function)
            new = trace()
        except Exception as error:
            if _OF_ANOTHER_TRACE.search(str(error)):
                return None
            raise
        finally:
            self._going_back, self._set_aside = None, set()
        return None if any(map(tf.is_symbolic_tensor, new.captured_inputs)) else new


def _contents(trace: Any) -> list[object]:
    """Describe what a trace computes, leaving out the names that TensorFlow numbers anew in each."""
    places = {op: place for place, op in enumerate(all_ops(trace.graph))}
    contents: list[object] = [id(each) for each in trace.graph.external_captures if tap_of(each) is None]
    for op in places:
        attrs = {name: value for name, value in op.node_def.attr.items() if not name.startswith("_")}
        plain = {name: value for name, value in attrs.items() if not value.func.name and not value.list.func}
        contents.append((op.type, [(places[each.op], each.value_index) for each in op.inputs], plain))
    return contents
