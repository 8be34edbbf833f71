"""The PyTensor backend: symbolic costs, code that calls `grad` or `pushforward`, compiled functions, and PyMC."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext

from gradviz.backends.pytensor.recorder import PyTensorRecorder as make_recorder
from gradviz.errors import WrongTypeError
from gradviz.record.request import Options

__all__ = ["adapt", "make_recorder", "without_old_traces"]

without_old_traces = nullcontext  # a graph is an object like any other, and is made anew


def _is_symbolic(candidate: object) -> bool:
    return any(kind.__module__ == "pytensor.graph.basic" for kind in type(candidate).__mro__)


def adapt(target: object, args: tuple[object, ...], options: Options) -> Callable[[], object] | None:
    if not _is_symbolic(target):
        return None
    if args:
        raise WrongTypeError("A symbolic target takes no arguments: pass the values of its inputs as `inputs`.")
    return lambda: target
