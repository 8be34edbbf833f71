"""Taps, the hooks that read a training step's gradients, its matrices, and whether its update was skipped."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from gradviz.backends.jax import internals, libraries
from gradviz.backends.jax.backward.pullbacks import Pullback, is_plain
from gradviz.backends.jax.measure import carries_gradient, shape_of
from gradviz.backends.jax.trees import source_leaves
from gradviz.backends.jax.vocabulary import plain_name, role_of
from gradviz.backends.jax.watching.contexts import is_copying, is_tapping, is_tapping_everything
from gradviz.backends.jax.watching.labels import Accumulates, Applied, Matrix, Norms, Origin, Scale, Sources, Waits
from gradviz.backends.jax.watching.outlet import Outlet
from gradviz.record.cpython.imports import once_imported
from gradviz.record.cpython.patches import Patches
from gradviz.record.readings import Reading, matrix_at
from gradviz.record.source.files import nearest_user_frame
from gradviz.trace.roles import NEEDS_REGULAR_MATRIX

tree = jax.tree_util
# A pass's numbers: whether the loss is bad, the factor of its dynamic scaler or 0, the loss, and each gradient's norm.
# The norms are left out where only losses are read.
BAD_LOSS, SCALE, LOSS, NORMS = range(4)
_LARGEST_SQUARE = 1e28  # so that the sum of a finite gradient's squares is finite


class Taps:
    """The hooks of one step. They send what they read to the outlet, and call `after_pass` after each pass."""

    def __init__(self, outlet: Outlet, reading: Reading, after_pass: Callable[[], None]) -> None:
        self._outlet = outlet
        self._reading = reading
        self._after_pass = after_pass
        self._depth = 0

    @property
    def is_differentiating(self) -> bool:
        return self._depth > 0

    def install(self, patches: Patches) -> None:
        internals.wrap_body(patches, "vjp", self._vjp)
        internals.wrap_body(patches, "cond", self._cond)
        for primitive in internals.DEBUGGING:
            patches.wrap(primitive, "bind", self._debug)
        patches.enter_context(once_imported("keras", partial(self._tap_keras, patches)))

    def library_call(self, function: Any, args: Sequence[Any]) -> None:
        """Send the first argument of one of JAX's functions, if it is a matrix that must not be singular."""
        name = plain_name(getattr(function, "__name__", ""))
        if role_of(name) in NEEDS_REGULAR_MATRIX and args and carries_gradient(args[0]) and is_tapping_everything():
            frame = nearest_user_frame(sys._getframe())
            place = (frame.f_code.co_filename, frame.f_lineno) if frame else (None, None)
            self._outlet.send(Matrix(matrix_at(name, *place)), args[0])

    def _cond(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        """Send the choice of an Optax wrapper that may skip an update, or put it off."""
        if len(args) > 1 and is_tapping_everything():
            if libraries.is_finite_update(args[1]):
                self._outlet.send(Applied(), args[0])
            elif (accumulates := libraries.multi_steps_accumulates(args[1:])) is not None:
                self._outlet.send(Accumulates(), accumulates)
        return original(*args, **kwargs)

    def _debug(self, original: Any, *args: Any, **params: Any) -> Any:
        """Leave the code's prints and callbacks out of a copy, since its own call has made them."""
        is_own = self._outlet.owns(params.get("callback"))
        return [] if is_copying() and not is_own else original(*args, **params)

    def _tap_keras(self, patches: Patches) -> None:
        keras = sys.modules["keras"]
        if keras.backend.backend() == "jax":
            for optimizer in (keras.optimizers.Optimizer, keras.optimizers.LossScaleOptimizer):
                patches.wrap(optimizer, "stateless_apply", self._keras_update)

    def _keras_update(self, original: Any, optimizer: Any, optimizer_variables: Any, *args: Any, **kwargs: Any) -> Any:
        if is_tapping():
            for variable, value in zip(optimizer.variables, optimizer_variables, strict=False):
                if variable is getattr(optimizer, "dynamic_scale", None):
                    self._outlet.send(Scale(), value)
            if optimizer.gradient_accumulation_steps:
                self._outlet.send(Waits(), jnp.ones(()))
        return original(optimizer, optimizer_variables, *args, **kwargs)

    def _vjp(self, original: Any, function: Any, *primals: Any, **options: Any) -> Any:
        """Tap an outermost pass.

        One inside a differentiated function is part of that function's forward computation.
        """
        if self.is_differentiating or not is_plain(options) or not is_tapping():
            return original(function, *primals, **options)
        with self._differentiating():
            output, pullback, *aux = original(function, *primals, **options)
        frame = nearest_user_frame(sys._getframe())
        leaves = list(source_leaves(function, primals, frame.f_locals if frame else {}))
        users = (internals.behind_argnums(function) or (function,))[0]
        scale = libraries.dynamic_loss_scale(function)
        label = Norms(getattr(users, "__name__", ""), _sources(users, leaves), scale is not None)
        self._outlet.note(Origin(label, [leaf for _, _, leaf in leaves], output if scale is None else None))
        observed = tree.Partial(partial(self._pullback, label), pullback, output, scale)
        return (output, Pullback(observed, tree.Partial(getattr, pullback)), *aux)

    def _pullback(self, label: Norms, pullback: Any, output: Any, scale: Any, cotangent: Any) -> Any:
        try:
            with self._differentiating():
                gradients = pullback(cotangent)
        except Exception as error:
            self._reading.note_pass()
            self._reading.backward_error = error
            raise
        if not self.is_differentiating and is_tapping():
            losses = [leaf for leaf in tree.tree_leaves(output) if carries_gradient(leaf)]
            leaves = [leaf if carries_gradient(leaf) else 0.0 for leaf in tree.tree_leaves(gradients)]
            self._outlet.send(label, measure(losses, scale, leaves if is_tapping_everything() else []))
            self._after_pass()
        return gradients

    @contextmanager
    def _differentiating(self) -> Iterator[None]:
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1


def _sources(function: Any, leaves: Sequence[tuple[str, str, Any]]) -> Sources:
    """Describe what a function is differentiated by. A Keras model's method gets a bare list, which the model names."""
    sources = tuple((whole, path, shape_of(leaf)) for whole, path, leaf in leaves)
    variables = getattr(getattr(function, "__self__", None), "trainable_variables", ())
    if [tuple(variable.shape) for variable in variables] != [shape for _, _, shape in sources]:
        return sources
    return tuple((whole, each.path, shape) for (whole, _, shape), each in zip(sources, variables, strict=True))


def _measure(losses: list[jax.Array], scale: Any, gradients: list[jax.Array]) -> jax.Array:
    """Give a pass's numbers as one array."""
    bad_loss = jnp.zeros((), bool)
    for loss in losses:
        may_overflow = scale is not None and loss.dtype == jnp.float16  # by the scaling alone
        bad_loss |= jnp.any(jnp.isnan(loss) if may_overflow else ~jnp.isfinite(loss))
    total = sum(jnp.sum(jnp.real(loss), dtype=jnp.float32) for loss in losses)
    head = jnp.stack([jnp.asarray(each, jnp.float32) for each in (bad_loss, 0.0 if scale is None else scale, total)])
    if not gradients:
        return head
    sums = jnp.stack([jnp.sum(_squares(gradient)) for gradient in gradients])
    # Squares overflow long before a gradient does, which only a second, slower look can tell from an Inf.
    sums = jax.lax.cond(jnp.isinf(sums).any(), lambda: jnp.stack(list(map(_capped_sum, gradients))), lambda: sums)
    return jnp.concatenate([head, jnp.sqrt(sums)])


def _squares(gradient: jax.Array) -> jax.Array:
    return jnp.square((jnp.abs(gradient) if jnp.iscomplexobj(gradient) else gradient).astype(jnp.float32))


def _capped_sum(gradient: jax.Array) -> jax.Array:
    squares = _squares(gradient)
    return jnp.sum(jnp.where(jnp.isfinite(gradient), jnp.minimum(squares, _LARGEST_SQUARE), squares))


measure = jax.jit(_measure)
