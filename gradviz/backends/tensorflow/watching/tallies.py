"""The few numbers that stand for a loss and its gradients, computed at once or by ops that are added to a graph."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tensorflow as tf

from gradviz.backends.tensorflow import internals
from gradviz.backends.tensorflow.log_types import TfTensor
from gradviz.backends.tensorflow.measure import Meter
from gradviz.trace.stats import Array

_MEASURABLE = (internals.EagerTensor, tf.IndexedSlices)
_HEAD = 5  # a graph's tally is one vector: this many numbers, and then the norms


@dataclass(frozen=True, slots=True)
class Tally:
    """What a tap measured. One in a compiled loop gives the means over its runs."""

    bad_loss: bool = False
    bad_gradient: bool = False
    scale: float | None = None  # of a dynamic loss scaler
    loss: float | None = None  # before that scaling
    norms: Sequence[float] = field(default_factory=list)  # of the gradients, which are still scaled
    runs: int = 1

    @property
    def is_bad(self) -> bool:
        return self.bad_loss or self.bad_gradient


def float_tensors(candidates: Iterable[Any]) -> list[TfTensor]:
    return [each for each in candidates if tf.is_tensor(each) and each.dtype.is_floating]


def tally_now(losses: Sequence[TfTensor], scale: Any, gradients: Sequence[TfTensor]) -> Tally:
    """Measure eager tensors. Of those on an accelerator only the norms are fetched, all together."""
    meter = Meter(fetches_small=False)
    measured = [
        meter.of_gradient(each if type(each) in _MEASURABLE else tf.convert_to_tensor(each))
        for each in (*losses, *gradients)
    ]
    norms = [stats.norm if stats else 0.0 for stats in measured]
    of_losses, of_gradients = norms[: len(losses)], norms[len(losses) :]
    return Tally(
        bad_loss=not all(map(math.isfinite, of_losses)),
        bad_gradient=not all(map(math.isfinite, of_gradients)),
        scale=None if scale is None else float(scale) or None,
        loss=sum(float(_mean(loss)) for loss in losses) if losses else None,
        norms=of_gradients,
    )


def tally_in_graph(losses: Sequence[TfTensor], scale: Any, gradients: Sequence[TfTensor], with_norms: bool) -> TfTensor:
    """Build the ops that compute a tally as a vector, to which further runs can be added."""
    elements = [_elements(gradient) for gradient in gradients]
    total = sum(tf.cast(_mean(loss), tf.float32) for loss in losses)
    head = [1.0, _any_bad(map(_elements, losses)), _any_bad(elements), 0.0 if scale is None else scale, total]
    parts = [tf.stack([tf.cast(number, tf.float32) for number in head])]
    if with_norms and elements:
        parts.append(tf.sqrt(2 * tf.stack([tf.cast(tf.nn.l2_loss(each), tf.float32) for each in elements])))
    return tf.concat(parts, 0)


def empty_vector(norm_count: int) -> Array:
    """Give the sum of no runs of `tally_in_graph`."""
    return np.zeros(_HEAD + norm_count, np.float32)


def tally_of_vector(vector: Array, has_loss: bool) -> Tally | None:
    """Read a sum of runs of `tally_in_graph`. None if it never ran, as in a branch that was not taken."""
    runs, *sums = vector.tolist()
    if not runs:
        return None
    bad_loss, bad_gradient, scale, loss, *norms = (each / runs for each in sums)
    return Tally(bool(bad_loss), bool(bad_gradient), scale or None, loss if has_loss else None, norms, int(runs))


def _mean(loss: TfTensor) -> TfTensor:
    """Give one number for a loss, which may have a value for each example."""
    loss = _elements(loss)
    return loss if loss.shape.rank == 0 else tf.reduce_mean(loss)


def _elements(gradient: TfTensor) -> TfTensor:
    """Give a gradient's numbers as a real, dense tensor of at least float32."""
    gradient = tf.convert_to_tensor(gradient.values if isinstance(gradient, tf.IndexedSlices) else gradient)
    gradient = tf.abs(gradient) if gradient.dtype.is_complex else gradient
    return gradient if gradient.dtype in (tf.float32, tf.float64) else tf.cast(gradient, tf.float32)


def _any_bad(tensors: Iterable[TfTensor]) -> TfTensor:
    """Tell by plain sums whether any element is NaN or Inf. Squares overflow long before a gradient does."""
    sums = [tf.reduce_sum(tensor) for tensor in tensors] or [tf.zeros(())]
    widest = max((each.dtype for each in sums), key=lambda dtype: dtype.size)
    return tf.logical_not(tf.reduce_all(tf.math.is_finite(tf.stack([tf.cast(each, widest) for each in sums]))))
