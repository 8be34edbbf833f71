"""What stands in for the recorder and the guard under a JAX whose private names are not the expected ones."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from typing import NoReturn

import jax

from gradviz.backends.guard import Reading, StepCall
from gradviz.backends.jax.measure import holds_arrays
from gradviz.backends.protocol import Interest
from gradviz.errors import WrongStateError


def what_is_missing() -> str | None:
    """Other frameworks import JAX when it is installed, so a version that does not fit must not break their checks."""
    try:
        import gradviz.backends.jax.internals  # noqa: F401
    except (ImportError, AttributeError, ValueError) as error:
        return str(error)
    return None


class UnsupportedRecorder:
    def __init__(self, missing: str) -> None:
        self._missing = missing

    def __enter__(self) -> None:
        """Nothing can be patched."""

    def __exit__(self, *exception: object) -> None:
        """Nothing was patched."""

    def interest(self, result: object) -> Interest:
        return Interest(owns_result=holds_arrays(result))

    def finish(self, result: object, error: BaseException | None) -> NoReturn:
        _refuse(self._missing)


class UnsupportedGuard:
    def __init__(self, missing: str) -> None:
        self._missing = missing

    def around(self, call: StepCall, reading: Reading) -> AbstractContextManager[None]:
        if holds_arrays((call.args, call.kwargs)):
            _refuse(self._missing)
        return nullcontext()

    def undo(self, call: StepCall) -> None:
        """It never finds a step bad."""

    def accept(self) -> None:
        """Nothing was kept."""

    def team(self) -> None:
        """It never sees a pass."""


def _refuse(missing: str) -> NoReturn:
    raise WrongStateError(f"gradviz cannot record JAX {jax.__version__} ({missing}): install JAX 0.10.")
