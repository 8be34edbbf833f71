"""Each tf.function of a watched step runs as a twin: the same code and options, traced with taps in it."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import tensorflow as tf

from gradviz.backends.patches import Patches
from gradviz.backends.tensorflow import internals
from gradviz.backends.tensorflow.functions import only_works_as_graph


class Twins:
    def __init__(self) -> None:
        self._twins: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
        self._in_twin = 0
        self._in_closed = 0

    @property
    def may_tap(self) -> bool:
        """No tap goes into a graph of the user's own, nor into one that TensorFlow is about to rewrite."""
        return bool(tf.executing_eagerly() or (self._in_twin and not self._in_closed))

    def install(self, patches: Patches, while_tracing: Callable[[], AbstractContextManager[object]]) -> None:
        patches.wrap(*internals.CALL_FUNCTION, partial(self._call, while_tracing))

    def _call(self, while_tracing: Any, original: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self._in_closed or only_works_as_graph(function):
            self._in_closed += 1
            try:
                return original(function, *args, **kwargs)
            finally:
                self._in_closed -= 1
        if function not in self._twins:
            self._twins[function] = internals.clone_function(function)
        self._in_twin += 1
        try:
            with while_tracing():
                return original(self._twins[function], *args, **kwargs)
        finally:
            self._in_twin -= 1


def outlet(initial: Any) -> Any:
    """A variable through which a graph hands out a value, from inside any branch, loop or replica."""
    with tf.init_scope():
        return internals.ResourceVariable(initial, trainable=False, name="gradviz_outlet")
