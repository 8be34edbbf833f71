"""Reducing an array to a few numbers on the devices that hold it. Each function is compiled once for a shape."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial, wraps
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import AxisType, Mesh, NamedSharding

from gradviz.backends.jax import internals
from gradviz.record.device_meter import PIECE, Reductions
from gradviz.record.movement import stride_for
from gradviz.trace.stats import HISTOGRAM_BINS, Array


def _on_its_devices(function: Callable[..., jax.Array], static: Sequence[int] = ()) -> Callable[..., jax.Array]:
    """Jit a function so that it runs unrecorded, whichever mesh is set and however its arrays are sharded."""
    compiled = jax.jit(function, static_argnums=static)

    @wraps(function)
    def call(*args: Any) -> jax.Array:
        with internals.unrecorded(), internals.under_mesh(None):
            result: jax.Array = compiled(*map(_automatically_sharded, args))
            return result

    return call


def _automatically_sharded(array: Any) -> Any:
    """View the same shards without explicit axes, along which JAX would refuse to flatten or slice."""
    sharding = getattr(array, "sharding", None)
    if not isinstance(sharding, NamedSharding) or AxisType.Explicit not in sharding.mesh.axis_types:
        return array
    mesh = sharding.mesh
    automatic = Mesh(mesh.devices, mesh.axis_names, (AxisType.Auto,) * len(mesh.axis_names))
    return jax.device_put(array, NamedSharding(automatic, sharding.spec))


def _real(array: jax.Array) -> jax.Array:
    """Convert to floats of 32 bits or more. A complex number counts as its magnitude."""
    real = jnp.abs(array) if jnp.iscomplexobj(array) else array
    return real.astype(jnp.float64 if real.dtype.itemsize == 8 else jnp.float32)


def _bits(real: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Give each float's sign, and its magnitude as an integer. XLA's arithmetic takes a subnormal one for zero."""
    bits = lax.bitcast_convert_type(real, jnp.dtype(f"int{8 * real.dtype.itemsize}"))
    return bits < 0, bits & jnp.iinfo(bits.dtype).max


@_on_its_devices
def _squares(array: jax.Array) -> jax.Array:
    return jnp.sum(jnp.square(_real(array)))


@_on_its_devices
def _scaled_squares(array: jax.Array) -> jax.Array:
    """Give the largest element's power of two, and the sum of squares after dividing by it."""
    real = _real(array)
    width = int(jnp.finfo(real.dtype).nmant)
    _, magnitudes = _bits(real)
    exponents = jnp.maximum(magnitudes >> width, 1)
    mantissas = magnitudes - ((exponents - 1) << width)
    top = jnp.max(exponents)
    scaled = mantissas.astype(real.dtype) * 2.0**-width * jnp.exp2((exponents - top).astype(real.dtype))
    return jnp.stack([lax.bitcast_convert_type(top << width, real.dtype), jnp.sum(jnp.square(scaled))])


@partial(_on_its_devices, static=[1])
def _outline(array: jax.Array, with_histogram: bool) -> jax.Array:
    """Give the rows that `Reductions.outline` describes."""
    flat = _real(array).ravel()
    low, high = flat.min(), flat.max()

    def row(piece: jax.Array) -> jax.Array:
        signs, magnitudes = _bits(piece)
        is_zero, is_negative = magnitudes == 0, signs & (magnitudes != 0)
        numbers = [low, high, piece.sum(), is_zero.sum(), is_zero.argmax(), is_negative.sum(), is_negative.argmax()]
        if with_histogram:
            shares = (piece / 2 - low / 2) / (high / 2 - low / 2)  # halves cannot overflow
            bins = jnp.clip((shares * HISTOGRAM_BINS).astype(jnp.int32), 0, HISTOGRAM_BINS - 1)
            numbers += [(bins == each).sum() for each in range(HISTOGRAM_BINS)]
        return jnp.stack([number.astype(flat.dtype) for number in numbers])

    return jnp.stack([row(flat[start : start + PIECE]) for start in range(0, flat.size, PIECE)])


@_on_its_devices
def sample(array: jax.Array) -> jax.Array:
    """Pick the elements from which a weight's moves are estimated."""
    return lax.slice(array.ravel(), [0], [array.size], [stride_for(array.size)])


@_on_its_devices
def difference(before: jax.Array, after: jax.Array) -> jax.Array:
    """Subtract in 32 bits or more."""
    return after - before if jnp.iscomplexobj(after) else _real(after) - _real(before)


def fetch(arrays: Sequence[jax.Array]) -> list[Array]:
    """Copy arrays to the host. All transfers start before the first is waited for."""
    with internals.unrecorded():
        return list(jax.device_get(list(arrays)))


REDUCTIONS = Reductions(_squares, _scaled_squares, fetch, _outline)
