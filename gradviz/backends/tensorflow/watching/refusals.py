"""What cannot be watched: a TensorFlow 1 session that trains, and a step that is itself inside a graph or a replica."""

from __future__ import annotations

import weakref
from typing import Any, NoReturn

import tensorflow as tf

from gradviz.backends.tensorflow import internals
from gradviz.backends.tensorflow.forward.replicas import current_replica
from gradviz.backends.tensorflow.watching.ancestry import ancestors, is_named_as_derivative, writes_a_variable
from gradviz.errors import WrongStateError, WrongTypeError

_TRAINING_OPS: weakref.WeakKeyDictionary[Any, dict[str, bool]] = weakref.WeakKeyDictionary()  # by graph and name


def refuse(target: object, wrt: object) -> None:
    """Refuse to watch a session or a part of its graph."""
    is_session = isinstance(getattr(target, "__self__", target), internals.BaseSession)
    if is_session or isinstance(target, tf.Operation) or tf.is_symbolic_tensor(target):
        _refuse_session()


def refuse_training_session(original: Any, session: Any, fetches: Any, *args: Any, **kwargs: Any) -> Any:
    """Let a session run, unless it is asked to train."""
    wanted = (
        session.graph.as_graph_element(each) if isinstance(each, str) else each for each in tf.nest.flatten(fetches)
    )
    ops = (each.op if tf.is_symbolic_tensor(each) else each for each in wanted)
    if any(_is_training_op(op) for op in ops if isinstance(op, tf.Operation)):
        _refuse_session()
    return original(session, fetches, *args, **kwargs)


def _is_training_op(op: Any) -> bool:
    """Say whether running an op of a TensorFlow 1 graph writes a variable with something that comes from a gradient."""
    known = _TRAINING_OPS.setdefault(op.graph, {})
    if op.name not in known:
        writes = filter(writes_a_variable, ancestors([op], with_order=True))
        known[op.name] = any(map(is_named_as_derivative, ancestors(writes, with_order=True)))
    return known[op.name]


def _refuse_session() -> NoReturn:
    raise WrongTypeError(
        "A TensorFlow 1 Session loop cannot be watched: keep the feed of the step that fails, and call "
        "gradviz.check(loss, inputs=feed, session=session)."
    )


def refuse_surroundings() -> None:
    """Refuse a step that is being traced or runs in a replica, since it could be neither stopped nor undone."""
    if tf.inside_function():
        misuse = WrongStateError("A watcher cannot run inside a tf.function: write watch(tf.function(step)).")
        raise internals.past_autograph(misuse)
    if current_replica() is not None:
        raise WrongStateError("A watcher cannot run inside a replica: watch the function that calls strategy.run.")
