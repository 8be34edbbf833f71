"""Statistics of arrays: by NumPy where it can read the memory in place, and else on the array's devices."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import jax
import numpy as np

from gradviz.backends.jax import internals, reductions
from gradviz.backends.jax.log_types import JaxValue
from gradviz.backends.jax.measure import has_numbers
from gradviz.record.device_meter import DeviceMeter
from gradviz.record.movement import distance_between, sample_arrays
from gradviz.trace.stats import Array, Stats


def is_on_device(array: Any) -> bool:
    """Say whether an array is sharded, or lies elsewhere than on the default CPU device."""
    if type(array) is not internals.ConcreteArray:
        return False
    return _is_elsewhere(array.sharding)


@lru_cache(maxsize=256)
def _is_elsewhere(sharding: jax.sharding.Sharding) -> bool:
    device, *others = sharding.device_set
    return bool(others or device.platform != "cpu" or device.id)


class Meter:
    """Measures for one run. Statistics from a device are fetched together, when the first of them is read."""

    def __init__(self) -> None:
        self._device_meter = DeviceMeter(reductions.REDUCTIONS)
        self._of_values: dict[JaxValue, Stats | None] = {}

    def measure(self, array: jax.Array) -> Stats | None:
        """Measure an array. None if it has no numbers, as a key has not."""
        if not has_numbers(array):
            return None
        if is_on_device(array):
            return self._device_meter.measure(array, array.dtype.itemsize)
        return Stats.of(_in_place(array))

    def of_value(self, value: JaxValue) -> Stats | None:
        """Measure a value once. Its statistics outlast its elements."""
        if value not in self._of_values:
            self._of_values[value] = self.measure(value.live)
        return self._of_values[value]

    def distances(self, pairs: Sequence[tuple[Any, Any]]) -> list[float | None]:
        """Compute the norm of each pair's difference."""
        found: list[Stats | None] = []
        for before, after in pairs:
            if is_on_device(after):
                with internals.unrecorded():
                    stats = self.measure(reductions.difference(jax.device_put(before, after.sharding), after))
                found.append(stats and stats.shrink())
            else:
                found.append(Stats((), distance_between(_in_place(before), _in_place(after))))
        return [None if stats is None else stats.norm for stats in found]

    def flush(self) -> None:
        """Fetch what is waiting, which lets go of the arrays that were held only for that."""
        self._device_meter.flush()

    def close(self) -> None:
        self._of_values.clear()


def samples_of(arrays: Sequence[Any]) -> list[Array | None]:
    """Sample each array's elements, with one wait for all that are on devices. None gives None."""
    remote = {at: reductions.sample(array) for at, array in enumerate(arrays) if is_on_device(array) and array.size}
    fetched = dict(zip(remote, reductions.fetch(list(remote.values())), strict=True))
    local = sample_arrays([None if at in remote or each is None else _in_place(each) for at, each in enumerate(arrays)])
    return [
        fetched[at].astype(np.float64) if at in fetched and fetched[at].dtype.kind != "c" else sample
        for at, sample in enumerate(local)
    ]


def _in_place(array: jax.Array) -> Array:
    return np.asarray(array, getattr(array, "dtype", None))
