"""Reading JAX's arrays and ops for the trace."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import cache
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from gradviz.backends.jax.remains import Remains
from gradviz.record.assemble import Attributes, Measures
from gradviz.record.passes import projection
from gradviz.trace.model import Tensor
from gradviz.trace.stats import Array, Stats

if TYPE_CHECKING:  # this file must load under any JAX, and that one needs the private names
    from gradviz.backends.jax.log_types import JaxStep, JaxValue

_SHOWN_PARAMS = (int, float, tuple, np.dtype)
_PLUMBING = ("sharding", "weak_type", "semantics", "devices", "srcs")
_LONGEST_ATTRIBUTE = 80


@cache
def _traits(dtype: Any) -> tuple[str, bool, bool]:
    """Give a dtype's name, whether it can carry a gradient, and whether it has numbers to measure."""
    is_inexact = dtype is not None and bool(jnp.issubdtype(dtype, jnp.inexact))
    is_exact = dtype is not None and bool(jnp.issubdtype(dtype, jnp.integer) or dtype == np.bool_)
    return "unknown" if dtype is None else str(dtype.name), is_inexact, is_inexact or is_exact


def _dtype(array: jax.Array) -> Any:
    return np.dtype(bool) if type(array) is bool else getattr(array, "dtype", None)


def dtype_name(array: jax.Array) -> str:
    return _traits(_dtype(array))[0]


def shape_of(array: jax.Array) -> tuple[int, ...]:
    return tuple(getattr(array, "shape", ()))


def carries_gradient(array: jax.Array) -> bool:
    return _traits(_dtype(array))[1]


def has_numbers(array: jax.Array) -> bool:
    """Say whether there is anything to measure, unlike in a key or a reference."""
    return _traits(_dtype(array))[2] and type(array) is not jax.Ref


def is_array(candidate: object) -> bool:
    """Say whether it is a JAX array of numbers, and no tracer."""
    is_concrete = isinstance(candidate, jax.Array) and not isinstance(candidate, jax.core.Tracer)
    return is_concrete and _traits(_dtype(candidate))[2]


def holds_arrays(thing: object) -> bool:
    try:
        return any(isinstance(leaf, jax.Array) for leaf in jax.tree_util.tree_leaves(thing))
    except (TypeError, ValueError):  # a dict whose keys cannot be sorted
        return False


def any_may_vary(constants: Iterable[object]) -> bool:
    """Whether a gradient could be wanted for any of them. Under `jax.grad` such a constant would be a tracer."""
    return any(is_array(constant) and carries_gradient(constant) for constant in constants)


def direction_like(array: jax.Array) -> jax.Array | None:
    """Give the fixed random direction that stands for all of an array's elements. None for integers."""
    return gradient_like(projection(array.shape), array)


def gradient_like(elements: Array, array: jax.Array) -> jax.Array | None:
    """Make a gradient for an array, sharded as that is, since explicit axes are part of its type. None for integers."""
    if not carries_gradient(array):
        return None
    sharding = getattr(array, "sharding", None)
    return jnp.asarray(elements, array.dtype, device=sharding if isinstance(sharding, jax.NamedSharding) else None)


def array_of(array: jax.Array) -> Array | None:
    """Give the elements on the host. None if there are no numbers, or they were let go."""
    return np.asarray(array, _dtype(array)) if has_numbers(array) and type(array) is not Remains else None


def measures_by(stats_of: Callable[[JaxValue], Stats | None]) -> Measures:
    """Give the functions that read values and ops for the trace."""

    def tensor(value: JaxValue, producer: int) -> Tensor:
        name, differentiable, _ = _traits(_dtype(value.live))
        return Tensor(producer, shape_of(value.live), name, differentiable and not value.on_host, stats_of(value))

    return Measures(tensor, _attributes, lambda value: array_of(value.live), array_of)


def _attributes(step: JaxStep) -> Attributes:
    params = step.call.params if step.call is not None else {}
    if "jaxpr" in params:
        return ()
    shown = ((name, value) for name, value in params.items() if isinstance(value, _SHOWN_PARAMS))
    return tuple((name, str(value)[:_LONGEST_ATTRIBUTE]) for name, value in shown if not name.endswith(_PLUMBING))
