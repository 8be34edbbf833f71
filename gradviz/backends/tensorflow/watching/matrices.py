"""Taps on the matrices that determinants, inverses and similar ops take."""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

from gradviz.backends.tensorflow import internals
from gradviz.backends.tensorflow.log_types import Attrs, TfTensor
from gradviz.backends.tensorflow.measure import array_of
from gradviz.backends.tensorflow.vocabulary import kind_of
from gradviz.backends.tensorflow.watching.calls import GraphCall
from gradviz.backends.tensorflow.watching.naming import VariableNames
from gradviz.backends.tensorflow.watching.outlets import read_outlet, write_outlet
from gradviz.backends.tensorflow.watching.tracing import Tracing
from gradviz.record.cpython.patches import Patches
from gradviz.record.readings import matrix_at
from gradviz.record.source.files import is_user_file, nearest_user_frame
from gradviz.trace.roles import NEEDS_REGULAR_MATRIX
from gradviz.trace.stats import Array, condition_number

_MOST_MATRICES = 256  # a step may span a long evaluation


@dataclass(frozen=True, slots=True)
class _MatrixTap:
    place: str
    dtype: Any


class MatrixTaps:
    """Keeps the matrices of a sampled step, for their condition numbers."""

    def __init__(self, tracing: Tracing, is_differentiating: Callable[[], bool]) -> None:
        self._tracing = tracing
        self._is_differentiating = is_differentiating
        self._matrices: deque[tuple[str, Any]] = deque(maxlen=_MOST_MATRICES)  # each after its place
        self._is_watching = False

    def install(self, patches: Patches) -> None:
        """Tap the eager ops of a sampled step, from its first tape on. What comes before may be a long set-up."""
        patches.wrap(*internals.NEW_TAPE, partial(self._new_tape, patches.enter_context(ExitStack())))

    def read_outlets(self, call: GraphCall) -> None:
        self._matrices += [(tap.place, read_outlet(outlet, tap.dtype)) for tap, outlet in call.outlets(_MatrixTap)]

    def _new_tape(self, until_the_end: ExitStack, original: Any, *args: Any, **kwargs: Any) -> Any:
        if not self._is_watching and not tf.distribute.has_strategy():
            until_the_end.enter_context(self.watching())
        return original(*args, **kwargs)

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Tap the ops in the block. This slows eager ops, so only sampled steps and tracing use it."""
        if self._is_watching:
            yield
            return
        self._is_watching = True
        internals.add_op_callback(self._on_op)
        try:
            yield
        finally:
            internals.remove_op_callback(self._on_op)
            self._is_watching = False

    def clear(self) -> None:
        self._matrices.clear()

    def conditions(self, variables: Sequence[tuple[Any, Any]], names: VariableNames) -> dict[str, tuple[float, str]]:
        """Give each tapped matrix's condition number and dtype. `variables` have their values from before the step."""
        found: dict[str, tuple[float, str]] = {}
        for place, tensor in self._matrices:
            matrix = np.asarray(array_of(tensor))
            if (condition := condition_number(matrix)) is not None:
                variable = next(
                    (each for each, value in variables if each.trainable and _has_elements(value, matrix)), None
                )
                name = place if variable is None else f"`{names.of(variable)}`"
                dtype = (tensor if variable is None else variable).dtype.name
                found[name] = max((condition, dtype), found.get(name, (0.0, dtype)))
        return found

    def _on_op(
        self, name: Any, inputs: Any, attrs: Attrs, outputs: Any, op_name: Any = None, graph: Any = None
    ) -> None:
        op = name if type(name) is str else name.decode()
        if kind_of(op).role not in NEEDS_REGULAR_MATRIX or self._is_differentiating() or not self._tracing.may_tap:
            return
        with internals.stop_recording():
            matrix = tf.convert_to_tensor(inputs[0])
            if graph is None:
                frame = nearest_user_frame(sys._getframe())
                self._matrices.append(
                    (matrix_at(op, frame and frame.f_code.co_filename, frame and frame.f_lineno), matrix)
                )
            elif matrix.shape.rank is not None and matrix.shape[-2:].is_fully_defined():
                self._tap(op, matrix, [frame for frame in outputs[0].op.traceback if is_user_file(frame.filename)])

    def _tap(self, op: str, matrix: TfTensor, frames: Sequence[Any]) -> None:
        """Give a traced matrix an outlet. It holds NaN, which has no condition number, until the op has run."""
        if not matrix.shape.is_fully_defined():  # XLA needs a fixed shape, so keep only the batch's first matrix
            matrix = tf.reduce_sum(tf.reshape(matrix, [-1, *matrix.shape[-2:]])[:1], 0)
        place = matrix_at(op, frames[-1].filename, frames[-1].lineno) if frames else matrix_at(op, None, None)
        unset = np.full(matrix.shape, np.nan, matrix.dtype.as_numpy_dtype)
        write_outlet(self._tracing.outlet(_MatrixTap(place, matrix.dtype), unset), matrix)


def _has_elements(value: Any, matrix: Array) -> bool:
    array = array_of(value) if value.shape.num_elements() == matrix.size else None
    return array is not None and np.array_equal(array.ravel(), matrix.ravel())
