"""What a step does to the weights: whether they stay finite, how far they move, and whether the update has to wait."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np
import tensorflow as tf

from gradviz.backends.tensorflow import internals, state
from gradviz.backends.tensorflow.forward.layers import as_variable
from gradviz.backends.tensorflow.log_types import TfTensor, TfVariable
from gradviz.backends.tensorflow.measure import Meter, array_of, distances
from gradviz.backends.tensorflow.watching.naming import VariableNames
from gradviz.backends.tensorflow.watching.passes import Passes
from gradviz.backends.tensorflow.watching.undo import Snapshot, values_of
from gradviz.record.cpython.patches import Patches
from gradviz.record.readings import Reading

_ASSIGNMENTS = {"assign", "assign_add", "assign_sub", "scatter_add", "scatter_sub"}


class Updates:
    """Hooks optimizers and assignments, and tests what they have written."""

    def __init__(self, snapshot: Snapshot, names: VariableNames, passes: Passes, settle: Callable[[], None]) -> None:
        """`settle` is called after each update in eager code."""
        self._passes = passes
        self._snapshot = snapshot
        self._names = names
        self._settle = settle
        self._reading = Reading(False)
        self._optimizers: weakref.WeakSet[Any] = weakref.WeakSet()
        self._has_searched = False  # for optimizers whose calls were traced before this watcher
        self._has_updated = False  # in this step
        self._has_ever_updated = False
        self._gradients_wait = False  # an earlier step has left them for an update
        self._depth = 0

    @property
    def is_expected(self) -> bool:
        """Whether there are gradients to apply, so that a write to a weight is an update and no set-up."""
        return self._reading.has_pass or self._gradients_wait

    def install(self, patches: Patches, reading: Reading) -> None:
        self._reading, self._has_updated = reading, False
        patches.wrap(tf.compat.v1.train.Optimizer, "apply_gradients", self._apply)
        for kind in (internals.BaseResourceVariable, internals.ResourceVariable):
            for name in _ASSIGNMENTS & vars(kind).keys():
                patches.wrap(kind, name, self._assign)

    def install_keras(self, patches: Patches) -> None:
        for optimizer in (internals.keras_optimizer_base(), sys.modules["keras"].optimizers.LossScaleOptimizer):
            patches.wrap(optimizer, "apply", self._apply)

    def install_legacy_keras(self, patches: Patches) -> None:
        optimizers = sys.modules["tf_keras"].optimizers
        for optimizer in (optimizers.Optimizer, optimizers.legacy.Optimizer, *internals.legacy_loss_scalers()):
            patches.wrap(optimizer, "apply_gradients", self._apply)

    def note_written(self, variables: Sequence[TfVariable]) -> None:
        """Look at what an update has just written: weights, and the optimizer's state, which has their shapes."""
        if not (tested := [variable for variable in variables if variable.trainable]):
            return
        self._has_updated = self._has_ever_updated = True
        if not self._passes.are_small():  # else the state cannot overflow
            shapes = set(map(internals.declared_shape, tested))
            tested = [variable for variable in variables if internals.declared_shape(variable) in shapes]
        spoiled = self._spoiled(tested)
        self._reading.bad_weight |= any(variable.trainable for variable in spoiled)
        if slots := [variable for variable in spoiled if not variable.trainable]:
            own = {id(as_variable(each)) for optimizer in self._known_optimizers() for each in _variables_of(optimizer)}
            self._reading.bad_state |= any(id(internals.first_copy(variable)) in own for variable in slots)

    def scale_of_skip(self, written: Sequence[TfVariable]) -> float | None:
        """Give the scale of a dynamic loss scaler that has skipped its update in a graph which wrote these variables.

        A skip lowers the scale, which tf_keras holds at 1, and begins the count of good steps anew.
        """
        for scaler in filter(None, map(internals.scaler_variables, self._known_optimizers())):
            scale, good_steps = map(as_variable, scaler)
            if any(each is scale for each in written) and (saved := self._snapshot.before(scale)) is not None:
                before, now = float(saved), float(state.read(scale))
                if now < before or (now == before <= 1 and not int(state.read(good_steps))):
                    return before
        return None

    def fill_in(self) -> None:
        """Finish the reading of a step that trains."""
        reading, trained = self._reading, self._passes.trained
        self._gradients_wait = not self._has_updated
        if not self._has_updated:  # an update by raw ops passes no hook
            reading.bad_weight |= bool(self._spoiled([v for v in trained if self._snapshot.before(v) is not None]))
        reading.bad_weight &= not (reading.bad_loss or (reading.bad_gradient and reading.loss_scale is None))
        reading.bad_state &= not (reading.bad_loss or reading.bad_gradient or reading.bad_weight)
        reading.only_accumulates = self._only_accumulates()
        if reading.is_sampled:
            named = {name: variable for variable in trained if (name := self._names.of_parameter(variable))}
            reading.layer_types = {name: kind for name, v in named.items() if (kind := self._names.layer_type(v))}
            if self._has_updated and not reading.only_accumulates:
                reading.changes = self._changes(named)

    def _apply(self, original: Any, optimizer: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Let an optimizer update, and test all that the step has written so far."""
        self._optimizers.add(optimizer)
        if self._depth or not tf.executing_eagerly():
            return original(optimizer, *args, **kwargs)
        self._snapshot.end_set_up()
        self._reading.note_update()
        result = self._as_one_update(partial(original, optimizer, *args, **kwargs))
        self.note_written([variable for variable, _ in self._snapshot.values()])
        self._settle()
        return result

    def _assign(self, original: Any, variable: TfVariable, /, *args: Any, **kwargs: Any) -> Any:
        """Take a write to a weight after a pass for an update, as in a hand-written optimizer."""
        if self._depth or not (self.is_expected and variable.trainable and tf.executing_eagerly()):
            return original(variable, *args, **kwargs)
        if not self._has_updated:
            self._reading.note_update()
        result = self._as_one_update(partial(original, variable, *args, **kwargs))
        self.note_written([variable])
        self._settle()
        return result

    def _as_one_update(self, update: Callable[[], Any]) -> Any:
        """Run an update, whose inner optimizers and assignments are not updates of their own."""
        self._depth += 1
        try:
            return update()
        finally:
            self._depth -= 1

    def _spoiled(self, variables: Sequence[TfVariable]) -> list[TfVariable]:
        """List the variables with more NaN and Inf than before the step. A mask may hold -inf all along."""
        pairs = values_of(variable for variable in variables if variable.dtype.is_floating)
        if not pairs:
            return []
        test = _finiteness_test(tuple(variable.dtype for variable, _ in pairs))
        (are_finite,) = test.inference_fn.call_flat(*(value for _, value in pairs))
        doubtful = [pairs[at] for at in np.flatnonzero(~internals.view_of(are_finite))]
        return [each for each, now in doubtful if _count_nonfinite(now) > _count_nonfinite(self._snapshot.before(each))]

    def _known_optimizers(self) -> list[Any]:
        if not self._has_searched:
            self._optimizers.update(self._names.optimizers())
            self._has_searched = True
        return list(self._optimizers)

    def _only_accumulates(self) -> bool:
        """Say whether the step's gradients wait for a later update. Code without any update only reads gradients."""
        if not self._has_updated:
            is_whole_loop = self._reading.listener is not None  # a watched call may leave all updates to its caller
            return self._has_ever_updated or (is_whole_loop and bool(self._known_optimizers()))
        return any(map(self._is_between_updates, self._known_optimizers()))

    def _is_between_updates(self, optimizer: Any) -> bool:
        """Say whether an optimizer that accumulates was called in this step, and has not applied its sum."""
        optimizer = getattr(optimizer, "inner_optimizer", optimizer)
        if not (period := getattr(optimizer, "gradient_accumulation_steps", None)):
            return False
        counter = as_variable(internals.calls_of(optimizer))
        before, now = self._snapshot.before(counter), int(state.read(counter))
        return before is not None and int(before) != now and now % period != 0

    def _changes(self, named: dict[str, TfVariable]) -> dict[str, float]:
        """Measure each weight's move against its size. One that was all zeros has no such figure."""
        before = {name: value for name, v in named.items() if (value := self._snapshot.before(v)) is not None}
        moves = distances([(value, state.read(named[name])) for name, value in before.items()])
        meter = Meter(fetches_small=False)
        sizes = [meter.of_gradient(value) for value in before.values()]
        return dict.fromkeys(named.keys() - before.keys(), 0.0) | {
            name: move / size.norm
            for name, move, size in zip(before, moves, sizes, strict=True)
            if move is not None and size and size.norm
        }


@lru_cache(maxsize=32)
def _finiteness_test(dtypes: tuple[Any, ...]) -> Any:
    """Trace one function that tests all values at once. It also fails those whose squares overflow."""

    def are_finite(*values: TfTensor) -> TfTensor:
        return tf.math.is_finite([tf.nn.l2_loss(tf.cast(value, tf.float32)) for value in values])

    specs = (tf.TensorSpec(None, dtype) for dtype in dtypes)
    return tf.function(are_finite, autograph=False).get_concrete_function(*specs)


def _variables_of(optimizer: Any) -> list[Any]:
    """List an optimizer's state. The older optimizers do that by a method."""
    return list(optimizer.variables() if callable(optimizer.variables) else optimizer.variables)


def _count_nonfinite(value: TfTensor | None) -> int:
    return 0 if value is None else int(np.count_nonzero(~np.isfinite(np.asarray(array_of(value)))))
