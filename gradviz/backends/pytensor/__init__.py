"""The PyTensor backend: symbolic costs, code that calls `grad` or `pushforward`, compiled functions, and PyMC."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING, NoReturn

from gradviz.backends.protocol import Interest, Options, Recorder
from gradviz.errors import WrongStateError, WrongTypeError

if TYPE_CHECKING:
    from gradviz.backends.run import Run

__all__ = ["adapt", "recorder"]


@cache
def _what_is_missing() -> str | None:
    """A version that does not fit must not break the checks of other frameworks in the same process."""
    try:
        import gradviz.backends.pytensor.internals  # noqa: F401
    except (ImportError, AttributeError) as error:
        return str(error)
    return None


def _is_symbolic(candidate: object) -> bool:
    return any(kind.__module__ == "pytensor.graph.basic" for kind in type(candidate).__mro__)


class _UnsupportedRecorder:
    def __enter__(self) -> None:
        """Nothing can be patched."""

    def __exit__(self, *exception: object) -> None:
        """Nothing was patched."""

    def interest(self, result: object) -> Interest:
        return Interest(owns_result=_is_symbolic(result))

    def finish(self, result: object, error: BaseException | None) -> NoReturn:
        raise WrongStateError(f"gradviz cannot record this PyTensor ({_what_is_missing()}): install PyTensor 3.")


def recorder(run: Run) -> Recorder:
    if _what_is_missing():
        return _UnsupportedRecorder()
    from gradviz.backends.pytensor.recorders import PyTensorRecorder

    return PyTensorRecorder(run)


def adapt(target: object, args: tuple[object, ...], options: Options) -> Callable[[], object] | None:
    if not _is_symbolic(target):
        return None
    if args:
        raise WrongTypeError("A symbolic target takes no arguments: pass the values of its inputs as `inputs`.")
    return lambda: target
