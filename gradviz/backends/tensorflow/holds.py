"""How the log holds TensorFlow's tensors: directly at first, in a lean run through their values alone, or not at all.

A tape knows a tensor by its identity. So a value that is asked for again gets the very tensor that it had, for as long
as anybody holds that, and only otherwise one that is computed anew.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

from gradviz.backends.tensorflow import devices, internals
from gradviz.backends.tensorflow.forward.draws import Draws
from gradviz.backends.tensorflow.internals import tensor_id
from gradviz.backends.tensorflow.log_types import Call, Husk, TfStep, TfTensor, TfValue, attrs_by_name
from gradviz.backends.tensorflow.measure import Meter, bytes_of, is_matched_on_host, sample_tensors, value_stats
from gradviz.backends.tensorflow.vocabulary import kind_of
from gradviz.record.keeping.histograms import Histograms
from gradviz.record.keeping.holds import Holds
from gradviz.record.keeping.recall import Gone
from gradviz.record.log import Value
from gradviz.trace.roles import Role
from gradviz.trace.stats import Array, Stats

FILLERS = frozenset({"RecomputeGrad", "EagerPyFunc"})  # gradviz's own steps, which pass their inputs on
_READS = frozenset({"ReadVariableOp", "ResourceGather"})


class TensorFlowHolds(Holds):
    def __init__(self, values: dict[int, TfValue], draws: Draws) -> None:
        """`values` are by the id of a tensor. Those that are computed again are entered too."""
        self.meter = Meter()
        self._values = values
        self._draws = draws
        self._husks: dict[TfValue, Husk] = {}  # of the values that are back for a while
        self._histograms = Histograms()

    def size_of(self, value: TfValue) -> int:
        return bytes_of(value.live)

    def is_on_device(self, value: TfValue) -> bool:
        return not devices.is_on_host(value.live)

    def loosen(self, steps: Sequence[TfStep]) -> None:
        """Have each call refer to values in place of tensors, and forget a custom rule that can be made again."""
        for step in steps:
            if (call := step.call) is not None and not call.is_loose:
                known = [*step.inputs, *(self._values.get(tensor_id(each)) for each in call.inputs[len(step.inputs) :])]
                pairs = zip(call.inputs, known, strict=False)
                call.inputs = [
                    tensor if value is None or internals.is_handle(tensor) else value for tensor, value in pairs
                ]
                call.outputs, call.is_loose = list(step.outputs), True
                if call.backward_at is not None:
                    call.backward = _lost_rule

    def sample(self, values: Sequence[TfValue]) -> Sequence[Array | None]:
        return sample_tensors([value.live for value in values])

    def let_go(self, values: Sequence[TfValue]) -> None:
        for value in values:
            tensor = value.live
            husk = self._husks.pop(value, None) or self._first_husk(value)
            husk.tensor, value.live = weakref.ref(tensor), husk

    def take_back(self, value: TfValue) -> bool:
        tensor = existing(value.live)
        if tensor is not None:
            self._husks[value], value.live = value.live, tensor
        return tensor is not None

    def can_recompute(self, step: TfStep) -> bool:
        call = step.call
        if call is None or call.backward is not None:
            return call is not None and (call.backward_at is not None or step.op in FILLERS)
        if step.role is Role.RANDOM:
            return self._draws.repeat_of(step) is not None
        draws = "seed2" in (call.attrs or ())[::2]  # as fractional pooling does, which is not marked as stateful
        return step.op in _READS or not (draws or kind_of(step.op).is_stateful)

    def recompute(self, step: TfStep) -> None:
        gone = [value for value in step.outputs if value.is_gone]
        with tf.device(gone[0].live.device):
            outputs = self._outputs_of(step, gone[0].live)
        for value, tensor in zip(step.outputs, outputs, strict=True):
            if value.is_gone and not self.take_back(value):
                self._husks[value], value.live = value.live, tensor
                self._values[tensor_id(tensor)] = value

    def _outputs_of(self, step: TfStep, result: Husk) -> list[TfTensor]:
        """Run the step again. A variable is read from its logged version, since it may have been written since."""
        call = step.call
        assert call is not None
        inputs = [value.live for value in step.inputs]
        if call.backward_at is not None:  # a rule takes over the tensors that its function gave
            return inputs[len(call.inputs) :]
        if (draw := self._draws.repeat_of(step)) is not None:
            return draw()
        if step.op == "ResourceGather":
            axis = attrs_by_name(call.attrs).get("batch_dims")
            return [devices.gathered(devices.beside(result, inputs[0]), inputs[1], axis or 0)]
        if step.op in _READS or step.op in FILLERS:
            return [internals.untaped_copy(devices.beside(result, tensor)) for tensor in inputs]
        return internals.run_op(call.op, len(step.outputs), _tensors(call.inputs), call.attrs)

    def _first_husk(self, value: TfValue) -> Husk:
        """Measure a value, and drop what else of its step holds elements."""
        step, tensor = value.step, value.live
        husk = Husk(tensor.dtype, internals.shape_of(tensor), tensor.device, self._measure(value))
        if isinstance(step.origin, np.ndarray):
            husk.origin, step.origin = weakref.ref(step.origin), np.empty(0)
        elif step.role is Role.INPUT and step.origin is not None:
            step.origin = np.empty(0)
        self._draws.forget(step)
        if step.call is not None and step.call.backward is not None and not self.can_recompute(step):
            step.call.backward, step.call.forward = _lost_rule, None
        return husk

    def _measure(self, value: TfValue) -> Stats | None:
        step = value.step
        if step.op == "ReadVariableOp":
            return None  # the trace gives it those of the variable
        stats = value_stats(value) if is_matched_on_host(value) else self.meter.of_tensor(value.live)
        assert stats is not None
        if step.during is not None or step.role is Role.GRADIENT:
            return stats.shrink()
        return stats.summarise(self._histograms.is_due(value, stats.shape))


def existing(live: Any) -> TfTensor | None:
    """Give a value's tensor if it is still in memory, also where the log has let it go."""
    return live.tensor() if type(live) is Husk else live


def values_in(call: Call) -> list[TfValue]:
    """List the values that a loose call refers to."""
    return [each for each in (*call.inputs, *call.outputs) if type(each) is Value]


def with_tensors(call: Call) -> Call:
    """Give a call with its tensors in place. Raises `Gone` unless its values have been brought back."""
    if not call.is_loose:
        return call
    inputs, outputs = _tensors(call.inputs), _tensors(call.outputs)
    backward = call.backward if call.backward_at is None else partial(call.backward_at, inputs)
    if backward is _lost_rule or Husk in map(type, (*inputs, *outputs)):
        raise Gone
    return replace(call, inputs=inputs, outputs=outputs, backward=backward, is_loose=False)


def _tensors(entries: list[Any]) -> list[TfTensor]:
    return [each.live if type(each) is Value else each for each in entries]


def _lost_rule(*arriving: TfTensor) -> Any:
    """Stand in for a custom rule that was dropped, since it closed over its function's tensors."""
    raise Gone
