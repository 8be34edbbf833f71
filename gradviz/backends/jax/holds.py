"""How the log lets go of JAX's arrays, and gets them back."""

from __future__ import annotations

import math
from collections.abc import Sequence

import jax
import numpy as np

from gradviz.backends.jax import internals
from gradviz.backends.jax.forward.ops import IDENTITY
from gradviz.backends.jax.log_types import JaxStep, JaxValue, op_of
from gradviz.backends.jax.measure import has_numbers
from gradviz.backends.jax.meter import Meter, is_on_device, samples_of
from gradviz.backends.jax.remains import Remains, as_held
from gradviz.backends.jax.vocabulary import UNREPEATABLE
from gradviz.record.keeping.histograms import Histograms
from gradviz.record.keeping.holds import Holds
from gradviz.trace.stats import Array

_ARRAYS = (internals.ConcreteArray, np.ndarray, Remains)


class JaxHolds(Holds):
    """A value that is gone has `Remains` in place of its array."""

    def __init__(self, by_id: dict[int, JaxValue], meter: Meter) -> None:
        self._by_id = by_id
        self._meter = meter
        self._remains: dict[JaxValue, Remains] = {}  # also of the values that are back for a while
        self.has_met_device = False
        self._histograms = Histograms()

    def size_of(self, value: JaxValue) -> int:
        live = value.live
        is_array = issubclass(type(live), _ARRAYS) and has_numbers(live)
        return math.prod(live.shape) * live.dtype.itemsize if is_array else 0

    def is_on_device(self, value: JaxValue) -> bool:
        self.has_met_device |= (found := is_on_device(value.live))
        return found

    def sample(self, values: Sequence[JaxValue]) -> Sequence[Array | None]:
        return samples_of([value.live for value in values])

    def let_go(self, values: Sequence[JaxValue]) -> None:
        for value in values:
            if value not in self._remains:
                self._summarise(value)
                self._remains[value] = self._remains_of(value.live)
            if value.holder is not None:
                value.holder.live = self._remains[value]
            value.live = self._remains[value]
            if isinstance(value.step.origin, np.ndarray):
                value.step.origin = Remains(value.step.origin)

    def take_back(self, value: JaxValue) -> bool:
        array = as_held(value.live)
        if type(array) is Remains and value.step.call is IDENTITY:  # a stop's result is a copy of its input
            array = as_held(value.step.inputs[0].live)
        if type(array) is Remains or (isinstance(array, jax.Array) and array.is_deleted()):
            return False
        value.live = array
        return True

    def can_recompute(self, step: JaxStep) -> bool:
        if step.call is None or step.op in UNREPEATABLE:
            return False
        return step.derivative_of is None or step.call.key is not None  # else it may run the user's own rule

    def recompute(self, step: JaxStep) -> None:
        op, inputs = op_of(step), [value.live for value in step.inputs]
        with internals.unrecorded():
            # The step of a custom rule only hands on the results of its function, which are its last inputs.
            outputs = op.run(*inputs) if op.arguments is None else inputs[op.arguments :]
        for value, array in zip(step.outputs, outputs, strict=True):
            if value.is_gone:
                value.live = array

    def close(self) -> None:
        self._remains.clear()

    def _summarise(self, value: JaxValue) -> None:
        stats = self._meter.of_value(value)
        assert stats is not None
        if value.step.during is None:
            stats.summarise(self._histograms.is_due(value, tuple(value.live.shape)))
        else:  # a gradient
            stats.shrink()

    def _remains_of(self, array: jax.Array) -> Remains:
        """Make the remains, which take the array out of the table when it dies, before another can get its id."""
        by_id, key = self._by_id, id(array)
        return Remains(array, lambda _: by_id.pop(key, None))
