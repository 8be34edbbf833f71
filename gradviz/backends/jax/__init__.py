"""The JAX backend: eager code, jit and the other transformations, Optax, Flax and Equinox."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import jax

from gradviz.backends.jax.recorder import JaxRecorder as make_recorder
from gradviz.backends.jax.targets import with_parameters as adapt

__all__ = ["adapt", "make_recorder", "without_old_traces"]


@contextmanager
def without_old_traces() -> Iterator[None]:
    """Empty JAX's caches before and after, since they know a function by its identity and not by its code."""
    jax.clear_caches()
    try:
        yield
    finally:
        jax.clear_caches()
