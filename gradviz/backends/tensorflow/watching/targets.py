"""What can be watched: Keras's training function batch by batch, and no TensorFlow 1 session."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

import tensorflow as tf

from gradviz.backends.tensorflow import internals
from gradviz.errors import WrongTypeError


def refuse(target: object, wrt: object) -> None:
    is_session = isinstance(getattr(target, "__self__", target), internals.BaseSession)
    if is_session or isinstance(target, tf.Operation) or tf.is_symbolic_tensor(target):
        refuse_session()


def refuse_session(*_: object, **__: object) -> NoReturn:
    raise WrongTypeError(
        "A TensorFlow 1 Session loop cannot be watched: keep the feed of the step that fails, and call "
        "gradviz.check(loss, inputs=feed, session=session)."
    )


def on_batches(train_function: Any, model: Any) -> Callable[[Any], Any]:
    if not isinstance(train_function, internals.Function):
        return lambda batch: train_function(iter([batch]))
    # tf_keras compiles the fetching of the batch too, and several steps in one call.
    step = internals.legacy_step_function(train_function)
    return tf.function(  # type: ignore[no-any-return]
        tf.autograph.experimental.do_not_convert(lambda batch: step(model, iter([batch]))), reduce_retracing=True
    )
