"""The arrays that passes have differentiated by, and what an update makes of them."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradviz.backends.jax import internals
from gradviz.backends.jax.watching.contexts import is_tapping
from gradviz.record.cpython.patches import Patches
from gradviz.record.readings import Reading

Update = tuple[Any, Any]  # a weight before and after


class Weights:
    """Knows the weights for as long as they live, since an update may come steps after their pass."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[weakref.ref[Any], str | None]] = {}

    def __contains__(self, array: object) -> bool:
        return id(array) in self._known

    def meet(self, arrays: Iterable[object], names: Iterable[str | None]) -> None:
        """Take these for weights. One that `wrt` leaves out has no name."""
        for array, name in zip(arrays, names, strict=True):
            if isinstance(array, jax.Array | np.ndarray):
                forget = partial(self._known.pop, id(array))  # it gets the reference, as its default
                self._known[id(array)] = (weakref.ref(array, forget), name)

    def watch_sums(self, patches: Patches, on_update: Callable[[Sequence[Update]], None]) -> None:
        """Report each `weight + move` and `weight - move` outside compiled code, which is how every library updates."""

        def combine(original: Any, array: Any, other: Any) -> Any:
            result = original(array, other)
            is_update = array in self and type(result) is internals.ConcreteArray and result.shape == array.shape
            if is_update and is_tapping():
                on_update([(array, result)])
            return result

        for name in ("__add__", "__sub__"):
            patches.wrap(internals.ConcreteArray, name, combine)

    def judge(self, updates: Sequence[Update], reading: Reading) -> None:
        """Note in the reading whether the updates spoil a weight and, if the step is sampled, how far they move it."""
        with internals.unrecorded():
            rows = np.asarray(_compiled_compare(updates)).tolist()
        for (before, _), (norm, distance, is_spoilt) in zip(updates, rows, strict=True):
            reading.bad_weight |= bool(is_spoilt) and not (reading.bad_gradient or reading.bad_loss)
            name = self._known[id(before)][1]
            if reading.is_sampled and name is not None and norm and np.isfinite([norm, distance]).all():
                # Any other sum with a weight, such as its distance from a target, lies further from it.
                reading.changes[name] = min(distance / norm, reading.changes.get(name, np.inf))


def is_any_spoilt(updates: Sequence[Update]) -> bool:
    """Say whether an element that was finite has become NaN or Inf."""
    with internals.unrecorded():
        return bool(updates) and bool(np.asarray(_compiled_compare(updates))[:, -1].any())


def _compare(updates: Sequence[Update]) -> jax.Array:
    """Give for each weight its norm, the length of its move, and whether an element has become NaN or Inf."""
    rows = []
    for before, after in updates:
        wide = jnp.promote_types(before.dtype, jnp.float32)
        old, new = before.astype(wide), after.astype(wide)
        is_spoilt = jnp.any(jnp.isfinite(old) & ~jnp.isfinite(new))
        rows.append([jnp.sqrt(jnp.sum(jnp.abs(old) ** 2)), jnp.sqrt(jnp.sum(jnp.abs(new - old) ** 2)), is_spoilt])
    return jnp.array(rows)


_compiled_compare = jax.jit(_compare)
