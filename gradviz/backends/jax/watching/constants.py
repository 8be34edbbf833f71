"""The arrays that a staged function closes over. The text of a jaxpr, and that of its compiled form, leave them out."""

from __future__ import annotations

from typing import Any

import numpy as np

from gradviz.backends.jax import internals


def constants_of(staged: Any) -> list[Any]:
    """List what a closed jaxpr and the jitted functions inside it close over."""
    return [*staged.consts, *internals.nested_constants(staged.jaxpr)]


def are_equal(one: Any, other: Any) -> bool:
    """Say whether two constants are one array, or NumPy arrays with the same elements."""
    return one is other or (isinstance(one, np.ndarray) and np.array_equal(one, other))
