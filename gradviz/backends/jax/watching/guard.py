"""The guard around one training step: its hooks, and what it keeps to undo the step."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from typing import Any

import jax

from gradviz.backends.jax import internals
from gradviz.backends.jax.measure import shape_of
from gradviz.backends.jax.state import FirstValues
from gradviz.backends.jax.targets import is_of_another_framework, wrt_leaves
from gradviz.backends.jax.trees import parameter_leaves
from gradviz.backends.jax.watching.bindings import Bindings
from gradviz.backends.jax.watching.naming import GradientNames
from gradviz.backends.jax.watching.outlet import Outlet, Sent
from gradviz.backends.jax.watching.readings import fill_in
from gradviz.backends.jax.watching.tapped_functions import TappedFunctions
from gradviz.backends.jax.watching.taps import Norms, Taps
from gradviz.errors import WrongStateError
from gradviz.record.cpython.patches import Patches
from gradviz.record.readings import Reading, StepCall

# Part of the key of JAX's caches, so that nothing traced with taps runs unwatched, nor the other way round.
_TAPPED_BY = jax.make_user_context()
_SERIAL_NUMBERS = count()


class JaxGuard:
    def __init__(self, wrt: object) -> None:
        self._serial_number = next(_SERIAL_NUMBERS)
        shapes = {path: shape_of(leaf) for path, leaf in parameter_leaves(wrt)}
        self._naming = GradientNames(shapes)
        self._empty_wrt = None if shapes else wrt
        self._outlet = Outlet()
        self._taps = Taps(self._outlet, self._refuse_empty_wrt, self._end_a_bad_step)
        self._variables = FirstValues()
        self._tapped = TappedFunctions(self._outlet, self._variables.save)
        self._bindings: Bindings | None = None
        self._reading = Reading(False)
        self._sent: list[Sent] = []
        self._wants_matrices = True
        self._in_library = False
        self._knows_the_step = False

    @contextmanager
    def around(self, call: StepCall, reading: Reading) -> Iterator[None]:
        if not _is_eager():
            raise WrongStateError("A watcher cannot run inside jit, scan, grad or vmap: write watch(jax.jit(step)).")
        self._reading = reading
        self._bindings = Bindings([call.function, *call.args, *call.kwargs.values()], depth=1)
        # A step without matrices is compiled once. One with them gets a second form, which leaves them inside.
        self._wants_matrices = reading.is_sampled or not self._taps.has_matrices
        try:
            with Patches() as patches, _TAPPED_BY((self._serial_number, self._wants_matrices)):
                self._variables.watch(patches, _is_eager)
                self._taps.install(patches, reading)
                internals.intercept_jit(patches, self._jit)
                yield
        finally:
            self._read()
            self._knows_the_step |= reading.has_pass

    def undo(self, call: StepCall) -> None:
        assert self._bindings is not None
        self._variables.go_back()
        self._bindings.restore()

    def accept(self) -> None:
        self._variables.clear()
        self._bindings = None
        self._sent = []

    def team(self) -> None:
        """Give no team: processes that share a computation all get its results, and so the same reading."""

    def _jit(self, trace: Any, function: Any, options: Any, args: Any, kwargs: Any) -> Any:
        module = getattr(function, "__module__", None) or ""
        if module.startswith(__package__):  # a tapped function itself, or the measuring
            return trace(function, options, args, kwargs)
        if module.startswith("jax.") and not internals.donates(options):
            return self._library_jit(trace, function, options, args, kwargs)
        result = self._tapped.call(function, self._taps.is_differentiating, options, args, kwargs)
        self._end_a_bad_step()
        return internals.Returned(result), []

    def _library_jit(self, trace: Any, function: Any, options: Any, args: Any, kwargs: Any) -> Any:
        if self._wants_matrices and not self._in_library:
            self._taps.library_call(function, args)
        was_inside, self._in_library = self._in_library, True
        try:
            return trace(function, options, args, kwargs)
        finally:
            self._in_library = was_inside

    def _refuse_empty_wrt(self) -> None:
        """Raise as `check` does. It waits for a pass, since only that shows that `wrt` was meant for JAX."""
        if self._empty_wrt is not None and not is_of_another_framework(self._empty_wrt):
            wrt_leaves(self._empty_wrt)

    def _end_a_bad_step(self) -> None:
        """Abort a bad training step before the code stores its results, perhaps where `undo` does not look."""
        if not _is_eager():
            return
        if self._read():
            self._reading.note_pass()
        if self._knows_the_step and not self._taps.may_skip:
            if self._reading.bad_loss or (self._reading.bad_gradient and self._reading.loss_scale is None):
                self._reading.abort()

    def _read(self) -> bool:
        if arrived := self._outlet.take():
            self._sent += arrived
            fill_in(self._reading, self._sent, self._naming)
        return any(isinstance(label, Norms) for label, _ in arrived)


def _is_eager() -> bool:
    return internals.current_trace() is internals.EVAL_TRACE
