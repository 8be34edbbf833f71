"""JAX's side of `watch`."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from gradviz.backends.jax.forward.places import is_jax_module
from gradviz.backends.jax.watching.guard import JaxGuard
from gradviz.backends.jax.watching.keras_fit import batches_per_call, for_fit, on_batches
from gradviz.errors import WrongTypeError
from gradviz.record.backend import Guard

__all__ = ["batches_per_call", "for_fit", "make_guard", "on_batches", "refuse"]


def refuse(target: object, wrt: object) -> None:
    """Raise for a model, which can be called but trains nothing. `wrt` is checked at the first pass."""
    if is_jax_module(target):
        raise WrongTypeError("A model cannot be watched: pass the function that runs one training step on it.")


def make_guard(wrt: object, names: Callable[[], Mapping[str, object]]) -> Guard:
    return JaxGuard(wrt, names)
