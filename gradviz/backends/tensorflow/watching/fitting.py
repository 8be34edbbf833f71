"""Keras's training function, one batch at a time."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, cast

import tensorflow as tf

from gradviz.backends.tensorflow import internals
from gradviz.backends.tensorflow.watching.tracing import trace_for

_ON_BATCH = "gradviz_on_batch"  # kept on the training function, so that all watchers share its random streams


def batches_per_call(model: Any) -> int:
    return internals.steps_per_execution(model)


def on_batches(train_function: Any, model: Any) -> Callable[[Any], Any]:
    """Give a function that trains on one batch, or the model's own if that fetches just one by itself."""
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


def expect_batches(train_function: Any, model: Any, batches: Any) -> None:
    """Give all batches of an iterator one trace, if they share one when `fit` fetches them inside its graph.

    With a trace of its own, a smaller last batch would also get its own streams for seeded ops.
    """
    if not isinstance(batches, tf.data.Iterator | tf.distribute.DistributedIterator):
        return
    on_batch = getattr(train_function, _ON_BATCH, None) or internals.step_behind_fetch(train_function, model)
    if on_batch is not None:
        trace_for(on_batch, tf.nest.map_structure(_as_keras_passes_it, batches.element_spec))


def _as_keras_passes_it(spec: Any) -> Any:
    """Give None for an absent part of a batch."""
    return None if isinstance(spec, tf.OptionalSpec | internals.NoneTensorSpec) else spec
