"""Setting aside the traces of the user's tf.functions while their Python code is patched."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from gradviz.backends.tensorflow import internals
from gradviz.backends.tensorflow.forward.functions import only_works_as_graph
from gradviz.record.cpython.heap import instances_of
from gradviz.record.rehearsal.objects.contents import keep_mapping


@contextmanager
def without_old_traces() -> Iterator[None]:
    """Make each tf.function as new, and as it was afterwards. Any of them may call a patched function."""
    functions = instances_of(internals.Function)
    with ExitStack() as undo:
        for function in functions:
            if not only_works_as_graph(function):
                undo.callback(keep_mapping(vars(function)))
                internals.forget_traces(function)
        yield
