"""Keras 3 and tf_keras: layers as scopes, and optimizers as updates."""

from __future__ import annotations

import copy
import inspect
import sys
from typing import Any

import tensorflow as tf

from gradviz.backends.keras.frozen_fit import count_idle_batches, has_nothing_to_train
from gradviz.backends.keras.optimizers import epsilon_of, pace_of
from gradviz.backends.tensorflow import internals, state
from gradviz.backends.tensorflow.forward.capture import LOGITS, Capture
from gradviz.backends.tensorflow.forward.first_values import lacks_first_value
from gradviz.backends.tensorflow.forward.layers import all_layers, as_variable
from gradviz.backends.tensorflow.log_types import (
    TfPass,
    TfTensor,
    TfValue,
)
from gradviz.backends.tensorflow.measure import Meter, array_of
from gradviz.record.cpython.imports import once_imported
from gradviz.record.cpython.patches import Patches
from gradviz.record.log import OWN_TAPE, PassRecord
from gradviz.record.modes import watch_modes
from gradviz.record.optimizers import Slot
from gradviz.trace.model import Scope

_SEED_GENERATOR = "global_seed_generator"
_NAME_COUNTERS = "object_name_uids"


class KerasHooks:
    def __init__(self, capture: Capture, earlier: KerasHooks | None) -> None:
        self._capture = capture
        self._earlier = earlier  # those of the run that this one repeats
        self.called: dict[int, Any] = {}  # the outermost layers, by id
        self._layer_depth = 0
        self._first_globals: dict[str, Any] = {}

    def install(self, patches: Patches) -> None:
        patches.wrap(tf.compat.v1.train.Optimizer, "apply_gradients", self._apply_pairs)
        patches.enter_context(once_imported("keras", lambda: self._install_keras(patches)))
        patches.enter_context(once_imported("tf_keras", lambda: self._install_legacy(patches)))

    def _install_keras(self, patches: Patches) -> None:
        keras = sys.modules["keras"]
        if keras.backend.backend() != "tensorflow":
            return
        self._install_common(patches, keras)
        for optimizer in (internals.keras_optimizer_base(), keras.optimizers.LossScaleOptimizer):
            patches.wrap(optimizer, "apply", self._apply)
        patches.wrap(keras.optimizers.LossScaleOptimizer, "scale_loss", self._scale_loss)
        self._keep_globals(patches)

    def _install_legacy(self, patches: Patches) -> None:
        keras = sys.modules["tf_keras"]
        self._install_common(patches, keras)
        scalers = internals.legacy_loss_scalers()
        for optimizer in (keras.optimizers.Optimizer, keras.optimizers.legacy.Optimizer, *scalers):
            patches.wrap(optimizer, "apply_gradients", self._apply_pairs)
        for scaler in scalers:
            patches.wrap(scaler, "get_scaled_loss", self._scale_loss)

    def _install_common(self, patches: Patches, keras: Any) -> None:
        patches.wrap(keras.layers.Layer, "__call__", self._call_layer)
        patches.wrap(keras.losses.Loss, "__call__", self._call_in_scope)
        patches.wrap(keras.Model, "fit", self._train)
        patches.wrap(keras.Model, "train_on_batch", self._train)
        self._capture.keras_train_steps.add(inspect.unwrap(keras.Model.train_step).__code__)
        count_idle_batches(patches, keras, self._capture.run)
        watch_modes(patches, keras.__name__, self._capture.log, self._known)
        if finder := internals.logits_finder(keras):
            patches.wrap(*finder, self._find_logits)

    def _find_logits(self, original: Any, output: Any, from_logits: bool, op: str, *args: Any) -> Any:
        """Go back to the input of a plain softmax or sigmoid in an opened function, as Keras does in a graph."""
        capture = self._capture
        found = original(output, from_logits, op, *args)
        may_go_back = capture.sees_ops and capture.opened_functions and found[0] is output and hasattr(output, LOGITS)
        if may_go_back and capture.value_of(output, capture.here()).step.op == op:
            return getattr(output, LOGITS), True
        return found

    def _known(self, result: object) -> TfValue | None:
        is_recorded = self._capture.sees_ops and type(result) is internals.EagerTensor
        return self._capture.value_of(result, self._capture.here()) if is_recorded else None

    def _keep_globals(self, patches: Patches) -> None:
        """Put Keras's global seed generator back after the run. A rerun starts from the first run's globals."""
        tracker = internals.keras_globals()
        if tracker is None:
            return
        generator = getattr(tracker, _SEED_GENERATOR, None)
        counters = getattr(tracker, _NAME_COUNTERS, None)
        self._first_globals = {_SEED_GENERATOR: generator, _NAME_COUNTERS: copy.copy(counters)}
        patches.callback(lambda: setattr(internals.keras_globals(), _SEED_GENERATOR, generator))
        if self._earlier is not None:  # layers that are built again get the names that they had
            patches.callback(lambda: setattr(internals.keras_globals(), _NAME_COUNTERS, counters))
            setattr(tracker, _NAME_COUNTERS, copy.copy(self._earlier._first_globals.get(_NAME_COUNTERS)))
            setattr(tracker, _SEED_GENERATOR, self._earlier._first_globals.get(_SEED_GENERATOR))

    def _call_layer(self, original: Any, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        capture = self._capture
        if not capture.sees_ops:
            return original(layer, *args, **kwargs)
        if any("KerasTensor" in type(x).__name__ for x in tf.nest.flatten(args or list(kwargs.values()))[:1]):
            with capture.setting(is_recording=False):  # a model is being wired up, and its weights initialised
                return original(layer, *args, **kwargs)
        if self._layer_depth == 0:
            self.called[id(layer)] = layer
        self._layer_depth += 1
        try:
            return self._call_in_scope(original, layer, *args, **kwargs)
        finally:
            self._layer_depth -= 1
            self.called.setdefault(id(layer), layer)

    def _call_in_scope(self, original: Any, owner: Any, /, *args: Any, **kwargs: Any) -> Any:
        log = self._capture.log
        outer = log.scope
        log.scope = Scope(str(getattr(owner, "name", None) or type(owner).__name__), type(owner).__name__, outer)
        try:
            return original(owner, *args, **kwargs)
        finally:
            log.scope = outer

    def _train(self, original: Any, model: Any, /, *args: Any, **kwargs: Any) -> Any:
        capture = self._capture
        self.called.setdefault(id(model), model)
        passes = len(capture.log.passes)
        try:
            return original(model, *args, **kwargs)
        finally:
            if capture.sees_ops and len(capture.log.passes) == passes and has_nothing_to_train(model):
                self._note_idle_training(model)

    def _note_idle_training(self, model: Any) -> None:
        """Log a training call with nothing to train as a pass that asked for the frozen weights and got nothing."""
        capture = self._capture
        frozen = [weight for layer in all_layers([model]) for weight in internals.declared_trainable(layer)]
        holders = [capture.holder_of(internals.backing_variable(weight)) for weight in frozen]
        if holders:
            record: TfPass = PassRecord([], holders, capture.here(), OWN_TAPE, len(capture.log.steps))
            record.gradients.of_sources = dict.fromkeys(holders)
            capture.log.passes.append(record)

    def _apply(self, original: Any, optimizer: Any, grads: Any, trainable_variables: Any = None) -> Any:
        if not self._capture.sees_ops:
            return original(optimizer, grads, trainable_variables)
        variables = None if trainable_variables is None else list(trainable_variables)
        self._note_update(
            optimizer, grads, internals.optimized_variables(optimizer) if variables is None else variables
        )
        with self._capture.setting(is_recording=False):
            return original(optimizer, grads, variables)

    def _apply_pairs(self, original: Any, optimizer: Any, grads_and_vars: Any, *args: Any, **kwargs: Any) -> Any:
        if not self._capture.sees_ops:
            return original(optimizer, grads_and_vars, *args, **kwargs)
        pairs = list(grads_and_vars)
        self._note_update(optimizer, [pair[0] for pair in pairs], [pair[1] for pair in pairs])
        with self._capture.setting(is_recording=False):
            return original(optimizer, pairs, *args, **kwargs)

    def _note_update(self, optimizer: Any, gradients: Any, variables: Any) -> None:
        capture = self._capture
        capture.updated_frozen.update(
            id(as_variable(each)) for each in variables if not getattr(each, "trainable", True)
        )
        backing = map(internals.backing_variable, variables)
        copies = (one for each in backing if isinstance(each, tf.Variable) for one in internals.all_copies(each))
        holders = [capture.holder_of(variable) for variable in copies]
        with capture.setting(is_recording=False):
            pace = pace_of(optimizer, self._was_written)
            capture.optimizer_facts.note(optimizer, epsilon_of(optimizer), lambda: _slots_of(optimizer), pace)
        capture.note_update(
            holders, list(gradients), capture.run.stacks.of_update(capture.here(), optimizer), optimizer
        )

    def _was_written(self, setting: object) -> bool:
        variable = as_variable(setting)
        copies = () if variable is None else internals.all_copies(variable)
        return any(internals.tensor_id(each.handle) in self._capture.variables.saved for each in copies)

    def _scale_loss(self, original: Any, optimizer: Any, loss: TfTensor) -> Any:
        scaled = original(optimizer, loss)
        capture = self._capture
        if capture.sees_ops and type(loss) is type(scaled) is internals.EagerTensor:
            plain, result = (capture.value_of(tensor, capture.here()) for tensor in (loss, scaled))
            factor = array_of(result.step.inputs[-1].live) if result.step.inputs else None
            if factor is not None and factor.size == 1:
                capture.log.scaled_losses[result] = (plain, float(factor.item()))
        return scaled


def _slots_of(optimizer: Any) -> list[Slot]:
    """Measure an optimizer's variables. The older optimizers list them by a method."""
    listed = optimizer.variables() if callable(optimizer.variables) else optimizer.variables
    named = ((getattr(each, "path", None) or each.name.removesuffix(":0"), as_variable(each)) for each in listed)
    meter = Meter()
    return [
        Slot(name, meter.of_tensor(state.read(variable)))
        for name, variable in named
        if variable is not None and variable.dtype.is_floating and not lacks_first_value(variable)
    ]
