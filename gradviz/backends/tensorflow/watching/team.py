"""The workers of a `MultiWorkerMirroredStrategy`, reached through its own collectives."""

from __future__ import annotations

from functools import cache
from typing import Any

import numpy as np
import tensorflow as tf

from gradviz.backends.tensorflow.forward.replicas import has_other_workers
from gradviz.record.backend import Team
from gradviz.trace.stats import Array


def team_of(strategy: Any) -> Team | None:
    return _Workers(strategy) if has_other_workers(strategy) else None


@cache
def _compiled_gather(strategy: Any) -> Any:
    """Compile a strategy's `gather` once. Called eagerly, it traces a new function each time."""
    return tf.function(lambda rows: strategy.gather(rows, axis=0), autograph=False)


class _Workers:
    """A `Team`. Each local replica sends the worker's numbers, and the first of them counts."""

    def __init__(self, strategy: Any) -> None:
        self._strategy = strategy
        self._local_replicas = len(strategy.extended.worker_devices)

    @property
    def rank(self) -> int:
        ids = self._strategy.experimental_distribute_values_from_function(lambda c: c.replica_id_in_sync_group)
        return int(self._strategy.experimental_local_results(ids)[0]) // self._local_replicas

    def gather(self, numbers: Array) -> Array:
        rows = self._strategy.experimental_distribute_values_from_function(lambda _: tf.constant(numbers[None]))
        return np.asarray(_compiled_gather(self._strategy)(rows))[:: self._local_replicas]
