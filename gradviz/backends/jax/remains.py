"""What stands in the log for an array that it has let go."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import jax
import numpy as np


class Remains:
    """An array's form, and the array itself for as long as something else holds it."""

    __slots__ = ("dtype", "find", "ndim", "shape", "sharding", "size", "type")

    def __init__(
        self, array: jax.Array | np.ndarray[Any, Any], on_death: Callable[[Any], object] | None = None
    ) -> None:
        self.shape, self.dtype, self.ndim, self.size = array.shape, array.dtype, array.ndim, array.size
        self.sharding = getattr(array, "sharding", None)
        self.type = jax.typeof(array)
        self.find: Callable[[], Any] = weakref.ref(array, on_death)


def as_held(live: Any) -> Any:
    """Give the object by which the code knows a value. If nothing holds that any more, give the remains."""
    array = live.find() if type(live) is Remains else None
    return live if array is None else array


def type_of(live: Any) -> Any:
    """Give the JAX type of an array, or of its remains."""
    return live.type if type(live) is Remains else jax.typeof(live)
