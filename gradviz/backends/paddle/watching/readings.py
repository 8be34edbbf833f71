"""What a guard measures: whether tensors are finite, in one transfer, and the condition of matrices."""

from __future__ import annotations

import math
import sys
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import paddle

from gradviz.backends.paddle import internals
from gradviz.backends.paddle.internals import Tensor
from gradviz.backends.paddle.measure import carries_gradient, dtype_name, is_tensor, measure, on_host
from gradviz.backends.paddle.vocabulary import role_of
from gradviz.record.cpython.patches import Patches
from gradviz.record.eager.soundness import Flaws
from gradviz.record.movement import sample_arrays, stride_for
from gradviz.record.readings import Reading, matrix_at
from gradviz.record.source.files import nearest_user_frame
from gradviz.trace.roles import NEEDS_REGULAR_MATRIX
from gradviz.trace.stats import Array, condition_number

_SUMMED_AS = dict.fromkeys((paddle.float16, paddle.bfloat16, paddle.float32), paddle.float32)
_SUMMED_AS[paddle.float64] = paddle.float64


def squares_of(tensors: Sequence[Tensor]) -> list[float]:
    """Compute each tensor's squared norm, with one transfer for each dtype. It is 0 for None and for integers."""
    squares = [0.0] * len(tensors)
    sums: dict[Any, dict[int, Any]] = defaultdict(dict)
    with paddle.no_grad(), internals.under_precision(None):
        for position, tensor in enumerate(tensors):
            if tensor is None or not internals.has_elements(tensor):
                continue
            if (dtype := tensor.dtype) in _SUMMED_AS and tensor.is_dense():
                wide = _SUMMED_AS[dtype]
                sums[wide][position] = internals.sum_of_squares(tensor if wide == dtype else tensor.astype(wide))
            elif carries_gradient(tensor) and (stats := measure(tensor)) is not None:
                squares[position] = stats.norm * stats.norm if stats.is_finite else math.nan
        for group in sums.values():
            for position, square in zip(group, paddle.concat(list(group.values())).tolist(), strict=True):
                squares[position] = square
    return squares


def flaws_among(tensors: Sequence[Tensor], squares: Sequence[float]) -> Flaws:
    """Count the NaNs and Infs of the tensors whose squared norm is not finite, since that may only have overflowed."""
    suspects = (tensor for tensor, square in zip(tensors, squares, strict=True) if not math.isfinite(square))
    arrays = ((tensor, array) for tensor in suspects if (array := on_host(tensor)) is not None)
    return [(tensor, count) for tensor, array in arrays if (count := int(np.count_nonzero(~np.isfinite(array))))]


def sample_tensors(tensors: Sequence[Tensor]) -> list[Array | None]:
    """Fetch a sample of each dense tensor's elements."""
    samples: list[Array | None] = []
    with paddle.no_grad(), internals.under_precision(None):
        for tensor in tensors:
            is_dense = tensor is not None and internals.has_elements(tensor) and tensor.is_dense()
            part = tensor.detach().reshape([-1])[:: stride_for(int(tensor.size))].contiguous() if is_dense else None
            samples += sample_arrays([None if part is None else on_host(part)])
    return samples


def note_norms(norms: dict[int, float | None], pairs: Sequence[tuple[Any, Any]], scale: float) -> None:
    """Note each source's gradient norm by its id. Of several passes, the last that gave it more than zeros counts."""
    for source, gradient in pairs:
        stats = measure(gradient)
        if stats is not None and (not stats.is_zero or not norms.get(id(source))):
            norms[id(source)] = stats.norm / scale
        norms.setdefault(id(source), None)


def watch_matrices(patches: Patches, reading: Reading, parameters: Callable[[], Mapping[str, Any]]) -> None:
    def note(op: str, original: Any, *args: Any, **kwargs: Any) -> Any:
        matrix = next(iter((*args, *kwargs.values())), None)
        array = on_host(matrix) if is_tensor(matrix) else None
        if array is not None and (condition := condition_number(array)) is not None:
            frame = nearest_user_frame(sys._getframe())
            place = matrix_at(op, frame and frame.f_code.co_filename, frame and frame.f_lineno)
            name = next((f"`{name}`" for name, tensor in parameters().items() if tensor is matrix), place)
            reading.conditions[name] = max((condition, dtype_name(matrix)), reading.conditions.get(name, (0.0, "")))
        return original(*args, **kwargs)

    for module, alias, op in internals.op_bindings():
        if role_of(op) in NEEDS_REGULAR_MATRIX:
            patches.wrap(module, alias, partial(note, op))
