"""Outlets: variables through which a graph hands out a value, from inside any branch, loop or replica.

An outlet belongs to the trace that writes it, so every later watcher finds it among the inputs of a call.
"""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from gradviz.backends.tensorflow import internals
from gradviz.backends.tensorflow.log_types import TfTensor

_TAG = "gradviz_outlet"


def make_outlet(tap: object, initial: Any, shape: Any = None) -> TfTensor:
    """Make an outlet that knows which `tap` writes it. It is a bare handle, so no list of variables shows it."""
    with tf.init_scope():
        handle = internals.handle_of(internals.ResourceVariable(initial, trainable=False, name=_TAG, shape=shape))
    setattr(handle, _TAG, tap)
    return handle


def tap_of(graph_input: object) -> Any:
    """Get the tap that writes this input of a graph. None unless the input is an outlet."""
    return getattr(graph_input, _TAG, None)


def read_outlet(outlet: TfTensor, dtype: Any) -> TfTensor:
    return internals.run_op("ReadVariableOp", 1, [outlet], ("dtype", dtype.as_datatype_enum))[0]


def write_outlet(outlet: TfTensor, value: TfTensor) -> None:
    tf.raw_ops.AssignVariableOp(resource=outlet, value=value)
