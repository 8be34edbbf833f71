"""Watching TensorFlow's derivatives as they run: what arrives at each op, and what leaves it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

from gradviz.backends.tensorflow import internals
from gradviz.backends.tensorflow.errors import classify_backward
from gradviz.backends.tensorflow.forward.capture import FRAMEWORK, Capture, untagged
from gradviz.backends.tensorflow.log_types import (
    Attrs,
    TfGradients,
    TfHolder,
    TfStep,
    TfTensor,
)
from gradviz.backends.tensorflow.measure import Meter, carries_gradient
from gradviz.record.cpython.patches import Patches
from gradviz.record.keeping.recall import Gone
from gradviz.record.log import Gradients, Raised
from gradviz.trace.model import FailureKind
from gradviz.trace.stats import Stats


class Observer:
    def __init__(self, capture: Capture) -> None:
        self._capture = capture
        self._seen: TfGradients | None = None
        self._is_probe = False
        self._measured: dict[int | None, Stats | None] = {}  # one gradient often passes several edges unchanged
        self._meter = Meter()
        self.depth = 0

    def install(self, patches: Patches) -> None:
        plain = internals.plain_gradient_function
        patches.callback(internals.set_gradient_function, plain)
        internals.set_gradient_function(patches.guard(plain, self._registered_rule))

    def observe(
        self, sources: Sequence[TfHolder], differentiate: Callable[[], Sequence[Any]], is_probe: bool = False
    ) -> tuple[TfGradients, Sequence[Any]]:
        """Run a differentiation whose first results belong to `sources`. Its exceptions go into the record."""
        seen: TfGradients = Gradients()
        results: Sequence[Any] = ()
        with self._watching(seen, is_probe):
            try:
                results = differentiate()
            except Gone:
                raise
            except Exception as error:  # in a sum of gradients, between ops
                seen.raised.append(Raised(FailureKind.BACKWARD, error, None))
            for holder, result in zip(sources, results, strict=False):
                seen.of_sources[holder] = None if result is None else self.stats(result)
        self._meter.flush()
        seen.credit_sources(value for holder in sources if not holder.is_variable for value in holder.versions)
        return seen, results

    def watched(self, step: TfStep, backward: Callable[..., Any], skipped: Sequence[int] = ()) -> Callable[..., Any]:
        """Wrap a custom backward function so that it is observed like a registered rule."""
        return lambda *arriving: self._derivative(step, arriving, skipped, partial(backward, *arriving))

    @contextmanager
    def _watching(self, seen: TfGradients, is_probe: bool) -> Iterator[None]:
        self._seen = seen
        self._is_probe = is_probe
        self._measured = {}
        self.depth += 1
        try:
            yield
        finally:
            self.depth -= 1
            self._seen = None

    def _registered_rule(self, original: Any, op: str, attrs: Attrs, *rest: Any) -> Any:
        attrs, step = untagged(attrs)
        if step is None:
            return original(op, attrs, *rest)
        arriving, skipped = rest[3:5]  # after the number of inputs, the inputs and the outputs
        return self._derivative(step, arriving, skipped or (), partial(original, op, attrs, *rest))

    def _derivative(
        self, step: TfStep, arriving: Sequence[TfTensor], skipped: Sequence[int], rule: Callable[[], Any]
    ) -> Any:
        """Run a step's derivative, and measure the gradients that arrive and leave."""
        seen = self._seen
        capture = self._capture
        if seen is None or step.call is None:
            return rule()
        for value, gradient in zip(step.outputs, arriving, strict=False):
            if gradient is not None and (stats := self.stats(gradient)) is not None:
                seen.arrived[value] = stats
        outer = capture.derivative_of
        capture.derivative_of = step
        self._seen = None  # a tape inside the rule is not observed
        try:
            leaving = rule() if capture.run.journal is None else self._journaled(step, rule)
        except Gone:  # which is no fault of the derivative
            raise
        except Exception as error:
            kind, hint = classify_backward(step.op, error)
            seen.raised.append(Raised(kind, error, step, hint))
            return self._stand_ins(step, len(step.call.inputs))
        finally:
            self._seen = seen
            capture.derivative_of = outer
        listed = leaving if isinstance(leaving, (list, tuple)) else [leaving]
        for slot in range(min(len(listed), len(step.inputs), len(step.call.inputs))):
            if slot in skipped:
                continue
            if listed[slot] is None:
                seen.left[step, slot] = None
            elif (stats := self.stats(listed[slot])) is not None:
                seen.left[step, slot] = stats
        return leaving

    def _journaled(self, step: TfStep, rule: Callable[[], Any]) -> Any:
        with self._capture.run.journaled(FRAMEWORK, step.op, step.stack, backward=True):
            return rule()

    def _stand_ins(self, step: TfStep, count: int) -> list[Any]:
        """Make zeros for the gradients of a derivative that raised, so that the pass can find further faults."""
        tensors = [value.live for value in step.inputs[:count]]
        stand_ins = [
            internals.plain_constant(np.zeros(internals.shape_of(tensor), tensor.dtype.as_numpy_dtype))
            if carries_gradient(tensor) and tensor.dtype != tf.variant and not self._is_probe
            else None
            for tensor in tensors
        ]
        return stand_ins + [None] * (count - len(stand_ins))

    def stats(self, gradient: TfTensor) -> Stats | None:
        key = internals.tensor_id(gradient) if type(gradient) is internals.EagerTensor else None
        if key is None or key not in self._measured:
            stats = self._meter.of_gradient(gradient)
            self._measured[key] = stats and stats.shrink()
        return self._measured[key]
