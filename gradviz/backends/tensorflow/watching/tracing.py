"""A tf.function that is traced while it is watched gets taps: ops that measure gradients, matrices and draws.

That trace is the function's own, and stays. A copy would read Python values anew, and start its seeded ops again, since
their state lies in the kernels of one trace.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import tensorflow as tf

from gradviz.backends.tensorflow import internals
from gradviz.backends.tensorflow.forward.functions import only_works_as_graph
from gradviz.backends.tensorflow.log_types import TfTensor
from gradviz.backends.tensorflow.watching.outlets import make_outlet
from gradviz.backends.tensorflow.watching.retracing import Retracing
from gradviz.record.cpython.patches import Patches

_SIGNATURES: weakref.WeakKeyDictionary[Any, tuple[Any, ...]] = weakref.WeakKeyDictionary()


def trace_for(function: Any, *specs: Any) -> None:
    """Have a tf.function's watched calls use one trace for all arguments that fit the specs."""
    _SIGNATURES[function] = specs


class Tracing:
    """Follows the calls of tf.functions, to tell where a tap may be added."""

    def __init__(self) -> None:
        self._running: list[Any] = []  # a function that eager code has called, and those being traced inside it
        self._calls_without_taps = 0
        self.retracing = Retracing(self._without_taps)

    @property
    def may_tap(self) -> bool:
        """Whether a tap may be added here: not in a graph that is only built, nor one that TensorFlow will rewrite."""
        return bool(tf.executing_eagerly() or (self._running and not self._calls_without_taps))

    @property
    def is_in_outermost_graph(self) -> bool:
        """Whether the ops that are being traced run exactly once in each call, outside any branch or loop."""
        return len(self._running) == 1 and not tf.compat.v1.get_default_graph().outer_graph.building_function

    def install(self, patches: Patches, while_tracing: Callable[[], AbstractContextManager[object]]) -> None:
        """Hook one step. Each trace is made inside `while_tracing`."""
        self.retracing.begin_step()
        patches.wrap(*internals.CALL_FUNCTION, self._call)
        patches.wrap(*internals.TRACE_FUNCTION, partial(self._trace, while_tracing))
        patches.wrap(*internals.VECTORISE, self._without_taps)

    def outlet(self, tap: object, initial: Any, shape: Any = None) -> TfTensor:
        """Give the graph that is being traced an outlet."""
        for function in self._running:
            internals.export_from_copy(function)  # a SavedModel cannot hold an outlet
        return make_outlet(tap, initial, shape)

    def _without_taps(self, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._calls_without_taps += 1
        try:
            return original(*args, **kwargs)
        finally:
            self._calls_without_taps -= 1

    def _trace(self, while_tracing: Any, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        with while_tracing():
            return original(*args, **kwargs)

    def _call(self, original: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if only_works_as_graph(function):
            return self._without_taps(original, function, *args, **kwargs)
        self.retracing.before_any_call(function)
        if not self.may_tap:
            return self._without_taps(original, function, *args, **kwargs)
        self._running.append(function)
        try:
            if len(self._running) == 1:
                self._prepare(function, args, kwargs)
            return original(function, *args, **kwargs)
        finally:
            self._running.pop()

    def _prepare(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Make the trace that a call from eager code should find, where that is not left to the call."""
        if tf.config.functions_run_eagerly():
            return
        specs = _SIGNATURES.get(function)
        trace = partial(internals.own_trace, function, specs or args, kwargs)
        self.retracing.before_outer_call(function, trace)
        if specs:
            trace()
