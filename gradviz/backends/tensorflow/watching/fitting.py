"""Keras's training function, one batch at a time."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, cast

import tensorflow as tf

from gradviz.backends.tensorflow import internals

_ON_BATCH = "gradviz_on_batch"  # kept on the training function, so that all watchers share its random streams


def batches_per_call(model: Any) -> int:
    return internals.steps_per_execution(model)


def on_batches(train_function: Any, model: Any) -> Callable[[Any], Any]:
    if not isinstance(train_function, internals.Function):
        return lambda batch: train_function(iter([batch]))
    # tf_keras compiles the fetching of the batch too. Its own function goes on with the seeded ops of earlier calls.
    if batches_per_call(model) == 1 and model.distribute_strategy.num_replicas_in_sync == 1:
        return cast(Callable[[Any], Any], train_function)
    # It would take several steps at once, or fetch on accelerators, where the batch cannot be kept.
    if _ON_BATCH not in vars(train_function):
        step = internals.legacy_step_function(train_function)
        on_batch = tf.autograph.experimental.do_not_convert(lambda batch: step(model, iter([batch])))
        setattr(train_function, _ON_BATCH, tf.function(on_batch, reduce_retracing=True))
    return cast(Callable[[Any], Any], getattr(train_function, _ON_BATCH))
