"""Reading TensorFlow's tensors and ops for the trace."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cache, partial

import numpy as np

from gradviz.backends.tensorflow import devices, internals
from gradviz.backends.tensorflow.log_types import Call, Husk, TfStep, TfValue, attrs_by_name
from gradviz.backends.tensorflow.measure import Meter, array_of, traits_of
from gradviz.record.assemble import Attributes, Measures
from gradviz.trace.model import Tensor, Trace
from gradviz.trace.stats import Stats

_LONGEST_ATTRIBUTE = 80
# Their results have the same elements as their inputs, so they need not be measured again.
_KEEP_ELEMENTS = frozenset({"ReadVariableOp", "Identity", "Reshape", "Transpose", "ExpandDims", "Squeeze"})


def _tensor(meter: Meter, earlier: Sequence[Tensor], value: TfValue, producer: int) -> Tensor:
    if value.live is None:
        return Tensor(producer, (), "unknown", False, None)
    name, differentiable, has_numbers, _ = traits_of(value.live)
    shape = internals.shape_of(value.live)
    stats = _stats(meter, earlier, value, shape) if has_numbers else None
    return Tensor(producer, shape, name, differentiable and not value.on_host, stats)


def _stats(meter: Meter, earlier: Sequence[Tensor], value: TfValue, shape: tuple[int, ...]) -> Stats | None:
    """Measure a value. On the host its details wait until someone asks, but none may hold on to a device's memory."""
    step, live = value.step, value.live
    known = earlier[step.inputs[0].index].value if step.op in _KEEP_ELEMENTS and step.inputs else None
    if known is not None and step.op == "ReadVariableOp":
        return known
    if type(live) is Husk:
        return live.stats
    if not devices.is_on_host(live):
        stats = meter.of_tensor(live)
        return stats and stats.summarise(with_histogram=not value.derived)
    array = np.asarray(internals.view_of(live))
    return known.rearranged(array) if known is not None and known.size == math.prod(shape) else Stats.of(array)


def _attributes(known: dict[object, Attributes], step: TfStep) -> Attributes:
    call = step.call
    if call is None or not call.attrs:
        return ()
    try:
        shown = known.get((call.op, call.attrs))
    except (TypeError, ValueError):  # a list, or a shape that is not whole, has no hash
        return _shown(call)
    return known.setdefault((call.op, call.attrs), _shown(call)) if shown is None else shown


def _shown(call: Call) -> Attributes:
    hidden = _type_attributes(call.op)
    pairs = attrs_by_name(call.attrs).items()
    shown = [(name, value) for name, value in pairs if not (name in hidden or value is None or value is False)]
    return tuple((name, _text(value)) for name, value in shown)


@cache
def _type_attributes(op: str) -> frozenset[str]:
    """Name the op's attributes that are dtypes, which its tensors already show."""
    return frozenset(attr.name for attr in getattr(internals.op_definition(op), "attr", ()) if "type" in attr.type)


def _text(value: object) -> str:
    return (value.decode(errors="replace") if isinstance(value, bytes) else str(value))[:_LONGEST_ATTRIBUTE]


def measures_for(trace: Trace, meter: Meter) -> Measures:
    tensor, attributes = partial(_tensor, meter, trace.tensors), partial(_attributes, {})
    return Measures(tensor, attributes, lambda value: array_of(value.live), array_of)
