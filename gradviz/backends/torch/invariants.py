"""What is fixed about the result of an op that may choose a sign, a phase, a basis or an order.

Two devices choose differently, and both are right. So their results are compared by these arrays.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from gradviz.trace.stats import Array

# Their factors are packed, and depend on which of several equally good pivots or reflections was taken.
WITHOUT_INVARIANTS = frozenset({"geqrf", "ldl_factor", "ldl_factor_ex", "lu_factor", "lu_factor_ex", "lu_with_info"})


def invariants(op: str, function: Any, first_input: Callable[[], Array], results: Sequence[Array]) -> list[Array]:
    """Give the arrays in which any two right results of this call agree. For most ops, those are the results."""
    with np.errstate(all="ignore"):
        match op, results:
            case "svd", [left, values, right]:
                rows = right if function is torch.linalg.svd else _adjoint(right)  # `torch.svd` gives columns
                rank = values.shape[-1]
                return [values, (left[..., :rank] * values[..., None, :]) @ rows[..., :rank, :]]
            case "eigh", [values, vectors]:
                return [values, (vectors * values[..., None, :]) @ _adjoint(vectors)]
            case "eig", [values, vectors]:  # the vectors may have no inverse, so their equation is tested
                matrix = first_input()
                return [*_in_any_order(values), matrix + matrix @ vectors - vectors * values[..., None, :]]
            case "qr", [orthogonal, triangular]:
                return [orthogonal @ triangular if orthogonal.size else _adjoint(triangular) @ triangular]
            case "lu", [permutation, lower, upper] if permutation.size:
                return [permutation @ lower @ upper]
            case (("eigvals" | "topk" | "unique"), [values]):
                return _in_any_order(values)
    return list(results)


def _adjoint(matrices: Array) -> Array:
    return matrices.conj().swapaxes(-1, -2)


def _in_any_order(values: Array) -> list[Array]:
    return [np.sort(values.real, axis=None), np.sort(values.imag, axis=None)]
