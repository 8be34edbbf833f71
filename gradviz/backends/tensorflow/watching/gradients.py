"""Taps on each backward pass for weights, eager or compiled, and on the gradients that an optimizer is given."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from gradviz.backends.tensorflow import internals
from gradviz.backends.tensorflow.forward.layers import as_variable
from gradviz.backends.tensorflow.forward.replicas import current_replica
from gradviz.backends.tensorflow.log_types import TfTensor, TfVariable
from gradviz.backends.tensorflow.watching.passes import GradientTap, Passes
from gradviz.backends.tensorflow.watching.tallies import empty_vector, float_tensors, tally_in_graph, tally_now
from gradviz.backends.tensorflow.watching.tracing import Tracing
from gradviz.record.cpython.patches import Patches
from gradviz.record.readings import Reading


@dataclass(frozen=True, slots=True)
class _Scaled:
    """What a dynamic loss scaler made of a loss."""

    result: Any
    loss: TfTensor
    factor: Any


class GradientTaps:
    """Hooks the places where gradients are taken and applied, and tallies them for `Passes`."""

    def __init__(
        self, passes: Passes, tracing: Tracing, on_traced_tap: Callable[[], None], settle: Callable[[], None]
    ) -> None:
        """`on_traced_tap` is called after each tap that is added to a graph, and `settle` after each in eager code."""
        self._passes = passes
        self._tracing = tracing
        self._on_traced_tap = on_traced_tap
        self._settle = settle
        self._reading = Reading(False)
        self._scaled: list[_Scaled] = []
        self._tapped: dict[int, Any] = {}  # the step's gradients, by id
        self._scaler_depth = 0
        self._depth = 0  # of passes: a derivative may take one of its own

    @property
    def is_differentiating(self) -> bool:
        return self._depth > 0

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
        self._scaled, self._tapped = [], {}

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
        """Keep the loss from before a dynamic scaler, since only that one must be finite."""
        result = original(optimizer, loss)
        if getattr(optimizer, "dynamic", True) and self._tracing.may_tap:
            self._scaled.append(_Scaled(result, loss, original(optimizer, tf.ones((), loss.dtype))))
        return result

    def _apply_scaled(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        """Leave untapped what a loss scaler hands to its inner optimizer: it has tested that itself."""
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
        """Tally the gradients of those sources that are variables: now, or whenever the traced graph runs."""
        pairs = [pair for pair in zip(variables, gradients, strict=True) if pair[0] is not None]
        gradients = [gradient for _, gradient in pairs if gradient is not None]
        self._tapped.update({id(gradient): gradient for gradient in gradients})
        losses = float_tensors(losses)
        tap = GradientTap(
            tf.distribute.get_strategy(),
            flowing=[variable for variable, gradient in pairs if is_pass and gradient is not None],
            without_gradient=[variable for variable, gradient in pairs if gradient is None],
            replica=current_replica(),
            is_pass=is_pass,
            has_loss=bool(losses),
        )
        with internals.stop_recording():
            if not tf.executing_eagerly():
                vector = tally_in_graph(losses, scale, gradients, with_norms=is_pass)
                outlet = self._tracing.outlet(tap, empty_vector(len(tap.flowing)))
                tf.raw_ops.AssignAddVariableOp(resource=outlet, value=vector)
                self._on_traced_tap()
                return
            self._passes.note(tap, tally_now(losses, scale, gradients))
        self._settle()


def _graph_of(tensor: TfTensor) -> Any:
    return tensor.graph if tf.is_symbolic_tensor(tensor) else None
