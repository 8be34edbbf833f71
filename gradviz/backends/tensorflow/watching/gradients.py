"""Taps on the training step's losses and gradients: a few numbers for each backward pass, eager or compiled."""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from gradviz.backends.tensorflow import internals, state
from gradviz.backends.tensorflow.forward.layers import as_variable
from gradviz.backends.tensorflow.forward.replicas import current_replica
from gradviz.backends.tensorflow.log_types import (
    TfTensor,
    TfVariable,
)
from gradviz.backends.tensorflow.measure import Meter, array_of
from gradviz.backends.tensorflow.watching.naming import VariableNames
from gradviz.backends.tensorflow.watching.tapped_functions import TappedFunctions, output_variable
from gradviz.record.cpython.patches import Patches
from gradviz.record.readings import Reading
from gradviz.trace.stats import Array

# The head of a tap's numbers. The gradients' norms follow.
_RUNS, _BAD_LOSS, _BAD_GRADIENT, _SCALE, _NORMS = range(5)


@dataclass(frozen=True, slots=True)
class _Tap:
    """One place where gradients are taken or applied."""

    flowing: list[Any]  # the variables that have a gradient there
    without_gradient: list[Any]
    replica: int | None
    is_pass: bool


@dataclass(frozen=True, slots=True)
class _Scaled:
    """What a dynamic loss scaler made of a loss."""

    result: Any
    loss: TfTensor
    factor: Any


class GradientTaps:
    def __init__(self, functions: TappedFunctions) -> None:
        self._functions = functions
        self._reading = Reading(False)
        self._compiled: list[tuple[_Tap, Any, Any]] = []  # with its output variable, and the zeros that reset it
        self._eager: list[tuple[_Tap, Array]] = []
        self._scaled: list[_Scaled] = []
        self._tapped: dict[int, Any] = {}  # the training step's gradients, by id
        self._scaler_depth = 0
        self._depth = 0
        self.strategy: Any = None

    @property
    def is_differentiating(self) -> bool:
        return self._depth > 0

    def install(self, patches: Patches, reading: Reading) -> None:
        self._reading = reading
        patches.callback(self._tapped.clear)
        patches.callback(self._scaled.clear)
        patches.wrap(*internals.TAPE_GRADIENT, self._tape_gradient)
        patches.wrap(*internals.GRAPH_GRADIENTS, self._graph_gradients)
        if (keras := sys.modules.get("keras")) and keras.backend.backend() == "tensorflow":
            patches.wrap(keras.optimizers.LossScaleOptimizer, "scale_loss", self._scale_loss)
            patches.wrap(keras.optimizers.LossScaleOptimizer, "apply", self._apply_scaled)
            patches.wrap(internals.keras_optimizer_base(), "apply", self._apply)
        if "tf_keras" in sys.modules:
            for scaler in internals.legacy_loss_scalers():
                patches.wrap(scaler, "get_scaled_loss", self._scale_loss)

    def fill_in(self, reading: Reading, names: VariableNames) -> None:
        measured, self._eager = self._eager, []
        for tap, variable, zeros in self._compiled:
            numbers = np.asarray(array_of(state.read(variable)))
            if numbers[_RUNS]:
                measured.append((tap, numbers))
                state.write(variable, zeros)
        if not measured:  # the step may be another framework's, and so may `wrt`
            return
        reading.has_pass = True
        names.note_asked(variable for tap, _ in measured for variable in tap.flowing)
        bad = [(tap, numbers) for tap, numbers in measured if numbers[_BAD_LOSS] or numbers[_BAD_GRADIENT]]
        reading.bad_loss = any(numbers[_BAD_LOSS] for _, numbers in bad)
        reading.bad_gradient = any(numbers[_BAD_GRADIENT] for _, numbers in bad)
        if bad and all(numbers[_SCALE] for _, numbers in bad):
            reading.loss_scale = min(float(numbers[_SCALE] / numbers[_RUNS]) for _, numbers in bad)
        # Gradients that are about to be applied may have been summed over the replicas already.
        first = [tap for tap, _ in bad if tap.is_pass] or [tap for tap, _ in bad]
        reading.bad_replicas = tuple(sorted({tap.replica for tap in first if tap.replica is not None}))
        if reading.is_sampled or bad:
            reading.norms = _norms([(tap, numbers) for tap, numbers in measured if tap.is_pass], names)

    def _tape_gradient(self, original: Any, tape: Any, target: Any, sources: Any, *args: Any, **kwargs: Any) -> Any:
        variables = [internals.variable_behind(source) for source in sources]
        return self._pass(lambda: original(tape, target, sources, *args, **kwargs), target, variables)

    def _graph_gradients(self, original: Any, ys: Any, xs: Any, *args: Any, **kwargs: Any) -> Any:
        variables = [as_variable(x) for x in tf.nest.flatten(xs)]
        return self._pass(lambda: original(ys, xs, *args, **kwargs), tf.nest.flatten(ys), variables)

    def _pass(self, differentiate: Any, losses: Sequence[TfTensor], variables: Sequence[TfVariable]) -> Any:
        """Take a pass and tap it. A gradient by inputs alone is not tapped: it is part of the forward computation."""
        counts = not self._depth and self._functions.may_tap and any(variable is not None for variable in variables)
        self._depth += 1
        try:
            gradients = differentiate()
        except Exception as error:
            if self._depth == 1 and counts:
                self._reading.has_pass, self._reading.backward_error = True, error
            raise
        finally:
            self._depth -= 1
        if counts:
            scaled = self._scaling_of(losses)
            self._tap([scaled.loss] if scaled else losses, scaled and scaled.factor, variables, gradients, is_pass=True)
        return gradients

    def _scaling_of(self, losses: Sequence[TfTensor]) -> _Scaled | None:
        """Find the scaling that gave one of these losses. If the code has changed a scaled loss, take the newest."""
        graph = None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()
        here = [each for each in self._scaled[::-1] if _graph_of(each.result) is graph]
        return next((each for each in here if any(each.result is loss for loss in losses)), here[0] if here else None)

    def _scale_loss(self, original: Any, optimizer: Any, loss: TfTensor) -> Any:
        result = original(optimizer, loss)
        if getattr(optimizer, "dynamic", True) and self._functions.may_tap:
            self._scaled.append(_Scaled(result, loss, original(optimizer, tf.ones((), loss.dtype))))
        return result

    def _apply_scaled(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        self._scaler_depth += 1
        try:
            return original(*args, **kwargs)
        finally:
            self._scaler_depth -= 1

    def _apply(self, original: Any, optimizer: Any, grads: Any, trainable_variables: Any = None) -> Any:
        """Tap the gradients that changed since their pass: clipping by hand can make a NaN of a finite gradient."""
        changed = [gradient for gradient in grads if gradient is not None and id(gradient) not in self._tapped]
        if changed and not self._scaler_depth and self._functions.may_tap:
            self._tap([], None, changed, changed, is_pass=False)
        return original(optimizer, grads, trainable_variables)

    def _tap(
        self,
        losses: Sequence[TfTensor],
        scale: Any,
        variables: Sequence[TfVariable],
        gradients: Sequence[TfTensor],
        is_pass: bool,
    ) -> None:
        self.strategy = tf.distribute.get_strategy()
        pairs = [pair for pair in zip(variables, gradients, strict=True) if pair[0] is not None]
        flowing = [(variable, gradient) for variable, gradient in pairs if gradient is not None]
        gradients = [gradient for _, gradient in flowing]
        self._tapped.update({id(gradient): gradient for gradient in gradients})
        owners = [variable for variable, _ in flowing] if is_pass else []
        tap = _Tap(owners, [variable for variable, gradient in pairs if gradient is None], current_replica(), is_pass)
        losses = [loss for loss in losses if tf.is_tensor(loss) and loss.dtype.is_floating]
        if tf.executing_eagerly():
            self._eager.append((tap, _measured(losses, scale, gradients)))
            return
        with internals.stop_recording():
            numbers = _traced(losses, scale, gradients, with_norms=is_pass)
            variable = output_variable(np.zeros(numbers.shape, np.float32))
            variable.assign_add(numbers, read_value=False)
        with tf.init_scope():
            self._compiled.append((tap, variable, tf.zeros(numbers.shape)))


def _graph_of(tensor: TfTensor) -> Any:
    return tensor.graph if tf.is_symbolic_tensor(tensor) else None


def _measured(losses: Sequence[TfTensor], scale: Any, gradients: Sequence[TfTensor]) -> Array:
    """Compute a tap's numbers at once. Of tensors on an accelerator only the norms are fetched, all together."""
    meter = Meter(fetches_small=False)
    tensors = (*losses, *gradients)
    measured = [
        meter.of_gradient(each if isinstance(each, tf.IndexedSlices) else tf.convert_to_tensor(each))
        for each in tensors
    ]
    norms = [stats.norm if stats else 0.0 for stats in measured]
    of_losses, of_gradients = norms[: len(losses)], norms[len(losses) :]
    flags = [not all(map(math.isfinite, each)) for each in (of_losses, of_gradients)]
    return np.array([1, *flags, 0.0 if scale is None else float(scale), *of_gradients], np.float64)


def _traced(losses: Sequence[TfTensor], scale: Any, gradients: Sequence[TfTensor], with_norms: bool) -> Any:
    """Build the ops that compute a tap's numbers.

    Plain sums tell whether all is finite, since squares overflow long before a gradient does.
    """
    elements = [_elements(gradient) for gradient in gradients]
    head = [1.0, _any_bad(map(_elements, losses)), _any_bad(elements), 0.0 if scale is None else scale]
    parts = [tf.stack([tf.cast(number, tf.float32) for number in head])]
    if with_norms and elements:
        parts.append(tf.sqrt(2 * tf.stack([tf.cast(tf.nn.l2_loss(each), tf.float32) for each in elements])))
    return tf.concat(parts, 0)


def _elements(gradient: TfTensor) -> Any:
    gradient = tf.convert_to_tensor(gradient.values if isinstance(gradient, tf.IndexedSlices) else gradient)
    gradient = tf.abs(gradient) if gradient.dtype.is_complex else gradient
    return gradient if gradient.dtype in (tf.float32, tf.float64) else tf.cast(gradient, tf.float32)


def _any_bad(tensors: Any) -> Any:
    sums = [tf.reduce_sum(tensor) for tensor in tensors] or [tf.zeros(())]
    widest = max((each.dtype for each in sums), key=lambda dtype: dtype.size)
    return tf.logical_not(tf.reduce_all(tf.math.is_finite(tf.stack([tf.cast(each, widest) for each in sums]))))


def _norms(measured: Sequence[tuple[_Tap, Array]], names: VariableNames) -> dict[str, float | None]:
    """Give each parameter's gradient norm: the largest, if there are several passes or replicas."""
    norms: dict[str, float | None] = {}
    for tap, numbers in measured:
        scale = float(numbers[_SCALE] or numbers[_RUNS])  # both are sums over the runs, like the norms
        for variable, norm in zip(tap.flowing, numbers[_NORMS:].tolist(), strict=True):
            if (name := names.of_parameter(variable)) is not None:
                norms[name] = float(np.max([norm / scale, norms.get(name) or 0.0]))
    without_gradient = (names.of_parameter(variable) for tap, _ in measured for variable in tap.without_gradient)
    return norms | {
        name: None for name in (*without_gradient, *names.never_asked()) if name is not None and name not in norms
    }
