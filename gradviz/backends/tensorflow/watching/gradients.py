"""Taps on the training step's losses and gradients: a few numbers for each backward pass, eager or compiled."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from gradviz.backends.tensorflow import internals
from gradviz.backends.tensorflow.forward.layers import as_variable
from gradviz.backends.tensorflow.forward.replicas import current_replica
from gradviz.backends.tensorflow.log_types import (
    TfTensor,
    TfVariable,
)
from gradviz.backends.tensorflow.measure import Meter, array_of
from gradviz.backends.tensorflow.watching.calls import GraphCall
from gradviz.backends.tensorflow.watching.naming import VariableNames
from gradviz.backends.tensorflow.watching.outlets import read_outlet, write_outlet
from gradviz.backends.tensorflow.watching.tracing import Tracing
from gradviz.record.cpython.patches import Patches
from gradviz.record.readings import Reading
from gradviz.trace.stats import Array

# The head of a tap's numbers. The gradients' norms follow.
_RUNS, _BAD_LOSS, _BAD_GRADIENT, _SCALE, _LOSS, _NORMS = range(6)
_SMALL_NORM = 200


@dataclass(frozen=True, slots=True)
class GradientTap:
    """One place where gradients are taken or applied."""

    flowing: list[Any]  # the variables that have a gradient there
    without_gradient: list[Any]
    replica: int | None
    is_pass: bool
    strategy: Any
    has_loss: bool = False


@dataclass(frozen=True, slots=True)
class _Scaled:
    """What a dynamic loss scaler made of a loss."""

    result: Any
    loss: TfTensor
    factor: Any


class GradientTaps:
    def __init__(self, tracing: Tracing, on_traced_pass: Callable[[], None], settle: Callable[[], None]) -> None:
        """`settle` is called after each measurement in eager code."""
        self._tracing = tracing
        self._on_traced_pass = on_traced_pass
        self._settle = settle
        self._reading = Reading(False)
        self._measured: list[tuple[GradientTap, Array]] = []
        self._scaled: list[_Scaled] = []
        self._tapped: dict[int, Any] = {}  # the training step's gradients, by id
        self._trained: dict[int, TfVariable] = {}
        self._has_new_pass = False
        self._scaler_depth = 0
        self._depth = 0
        self.strategy: Any = None

    @property
    def is_differentiating(self) -> bool:
        return self._depth > 0

    @property
    def trained(self) -> list[TfVariable]:
        """The variables that have had a gradient in this step."""
        return list(self._trained.values())

    def are_small(self) -> bool:
        """Say whether the step's gradients are known to be so small that their squares fit even half precision."""
        norms = [numbers[_NORMS:] for tap, numbers in self._measured if tap.flowing]
        return bool(norms) and all(each.max() < _SMALL_NORM for each in norms)

    def install(self, patches: Patches, reading: Reading) -> None:
        self._reading = reading
        patches.wrap(*internals.TAPE_GRADIENT, self._tape_gradient)
        patches.wrap(*internals.GRAPH_GRADIENTS, self._graph_gradients)

    def install_keras(self, patches: Patches) -> None:
        scaler = sys.modules["keras"].optimizers.LossScaleOptimizer
        patches.wrap(scaler, "scale_loss", self._scale_loss)
        patches.wrap(scaler, "apply", self._apply_scaled)
        patches.wrap(internals.keras_optimizer_base(), "apply", self._apply)

    def install_legacy_keras(self, patches: Patches) -> None:
        for scaler in internals.legacy_loss_scalers():
            patches.wrap(scaler, "get_scaled_loss", self._scale_loss)

    def clear(self) -> None:
        self._measured, self._scaled, self._tapped, self._trained = [], [], {}, {}
        self._has_new_pass = False

    def take_new_pass(self) -> bool:
        """Say whether a pass has been taken since the last time that this was asked."""
        has_new_pass, self._has_new_pass = self._has_new_pass, False
        return has_new_pass

    def reset_outlets(self, call: GraphCall) -> None:
        """Clear the sums that a graph is about to add to. Unwatched calls have added to them too."""
        for tap, outlet in call.outlets(GradientTap):
            write_outlet(outlet, _zeros(tap))

    def read_outlets(self, call: GraphCall) -> None:
        for tap, outlet in call.outlets(GradientTap):
            numbers = np.asarray(array_of(read_outlet(outlet, tf.float32)))
            if numbers[_RUNS]:
                self._note(tap, numbers)

    def note_untapped(self, loss: TfTensor | None, weights: Sequence[TfVariable]) -> None:
        """Note a pass of which only the weights that it trained are known, and perhaps the loss."""
        strategy = internals.strategy_of(weights[0]) if weights else self.strategy
        losses = _floats([loss])
        self._note(GradientTap([], [], None, True, strategy, bool(losses)), _measured(losses, None, []))
        self._trained.update({id(variable): variable for variable in weights})

    def note_aside(self, pairs: Sequence[tuple[TfVariable, TfTensor]]) -> None:
        """Keep the norms of gradients that were computed aside. Their draws may differ, so they stop no run."""
        tap = GradientTap([variable for variable, _ in pairs], [], None, True, self.strategy)
        numbers = _measured([], None, [gradient for _, gradient in pairs])
        if not numbers[_BAD_GRADIENT]:
            self._measured.append((tap, numbers))

    def note_cause(self, pairs: Sequence[tuple[TfVariable, TfTensor]]) -> None:
        """Note the gradients of a bad step, which were computed aside."""
        tap = GradientTap([variable for variable, _ in pairs], [], None, True, self.strategy)
        self._note(tap, _measured([], None, [gradient for _, gradient in pairs]))

    def fill_in(self, reading: Reading, names: VariableNames) -> None:
        """Finish the reading of a step with a pass."""
        names.note_asked(self._trained.values())
        passes = [(tap, numbers) for tap, numbers in self._measured if tap.is_pass]
        if last := {tap.replica: float(each[_LOSS] / each[_RUNS]) for tap, each in passes if tap.has_loss}:
            reading.loss = sum(last.values())
        if reading.is_sampled or reading.bad_loss or reading.bad_gradient or reading.bad_weight or reading.bad_state:
            reading.norms = _norms(passes, names)

    def _note(self, tap: GradientTap, numbers: Array) -> None:
        """Add a tap's numbers to the reading."""
        reading = self._reading
        reading.has_pass, self.strategy = True, tap.strategy
        self._has_new_pass |= tap.is_pass
        self._measured.append((tap, numbers))
        self._trained.update({id(variable): variable for variable in tap.flowing})
        if not (numbers[_BAD_LOSS] or numbers[_BAD_GRADIENT]):
            return
        reading.bad_loss |= bool(numbers[_BAD_LOSS])
        reading.bad_gradient |= bool(numbers[_BAD_GRADIENT])
        bad = [(tap, each) for tap, each in self._measured if each[_BAD_LOSS] or each[_BAD_GRADIENT]]
        reading.loss_scale = min(float(each[_SCALE] / each[_RUNS]) for _, each in bad) or None
        # Gradients that are about to be applied may have been summed over the replicas already.
        first = [tap for tap, _ in bad if tap.is_pass] or [tap for tap, _ in bad]
        reading.bad_replicas = tuple(sorted({tap.replica for tap in first if tap.replica is not None}))

    def _tape_gradient(self, original: Any, tape: Any, target: Any, sources: Any, *args: Any, **kwargs: Any) -> Any:
        variables = [internals.variable_behind(source) for source in sources]
        return self._pass(lambda: original(tape, target, sources, *args, **kwargs), target, variables)

    def _graph_gradients(self, original: Any, ys: Any, xs: Any, *args: Any, **kwargs: Any) -> Any:
        variables = [as_variable(x) for x in tf.nest.flatten(xs)]
        return self._pass(lambda: original(ys, xs, *args, **kwargs), tf.nest.flatten(ys), variables)

    def _pass(self, differentiate: Any, losses: Sequence[TfTensor], variables: Sequence[TfVariable]) -> Any:
        """Take a pass and tap it. A gradient by inputs alone is not tapped: it is part of the forward computation."""
        counts = not self._depth and self._tracing.may_tap and any(variable is not None for variable in variables)
        self._depth += 1
        try:
            gradients = differentiate()
        except Exception as error:
            if self._depth == 1 and counts:
                self._reading.backward_error = error
                self._reading.note_pass()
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
        if getattr(optimizer, "dynamic", True) and self._tracing.may_tap:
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
        if changed and not self._scaler_depth and self._tracing.may_tap:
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
        pairs = [pair for pair in zip(variables, gradients, strict=True) if pair[0] is not None]
        flowing = [(variable, gradient) for variable, gradient in pairs if gradient is not None]
        gradients = [gradient for _, gradient in flowing]
        self._tapped.update({id(gradient): gradient for gradient in gradients})
        owners = [variable for variable, _ in flowing] if is_pass else []
        without = [variable for variable, gradient in pairs if gradient is None]
        losses = _floats(losses)
        tap = GradientTap(owners, without, current_replica(), is_pass, tf.distribute.get_strategy(), bool(losses))
        with internals.stop_recording():
            if not tf.executing_eagerly():
                numbers = _traced(losses, scale, gradients, with_norms=is_pass)
                tf.raw_ops.AssignAddVariableOp(resource=self._tracing.outlet(tap, _zeros(tap)), value=numbers)
                self._on_traced_pass()
                return
            self._note(tap, _measured(losses, scale, gradients))
        self._settle()


def _zeros(tap: GradientTap) -> Array:
    return np.zeros(_NORMS + len(tap.flowing), np.float32)


def _floats(losses: Sequence[Any]) -> list[TfTensor]:
    return [loss for loss in losses if tf.is_tensor(loss) and loss.dtype.is_floating]


def _total(losses: Sequence[TfTensor]) -> Any:
    """Give one number for the losses of a pass. One that has a value for each example counts with its mean."""
    return sum(tf.cast(tf.reduce_mean(_elements(loss)), tf.float32) for loss in losses)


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
    return np.array(
        [1, *flags, 0.0 if scale is None else float(scale), float(_total(losses)), *of_gradients], np.float64
    )


def _traced(losses: Sequence[TfTensor], scale: Any, gradients: Sequence[TfTensor], with_norms: bool) -> Any:
    """Build the ops that compute a tap's numbers.

    Plain sums tell whether all is finite, since squares overflow long before a gradient does.
    """
    elements = [_elements(gradient) for gradient in gradients]
    head = [1.0, _any_bad(map(_elements, losses)), _any_bad(elements), 0.0 if scale is None else scale, _total(losses)]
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


def _norms(measured: Sequence[tuple[GradientTap, Array]], names: VariableNames) -> dict[str, float | None]:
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
