"""Making, copying and reading arrays."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradviz.backends.jax import internals


def as_array(leaf: Any) -> Any:
    """Python's and NumPy's numbers become arrays where they cross into, or out of, a transformed function."""
    return jnp.asarray(leaf) if isinstance(leaf, int | float | complex | np.ndarray | np.generic) else leaf


def as_arrays(tree: Any) -> Any:
    """Also a copy of the containers, which a staged function cannot change for its caller."""
    return jax.tree_util.tree_map(as_array, tree)


def copy_of(array: Any) -> Any:
    """An equal array with an identity of its own. The log does not see it made."""
    with internals.unrecorded():
        return jax.device_put(array, may_alias=False) if hasattr(array, "dtype") or type(array) is bool else array


def read(array: Any) -> Any:
    """Its elements, for gradviz's own use: this is no exit of the user's."""
    with internals.unrecorded():
        return np.asarray(array)
