"""The guard around one training step: its hooks, and what it keeps to undo the step."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, partial
from threading import get_ident
from typing import Any

import jax

from gradviz.backends.jax import internals
from gradviz.backends.jax.measure import shape_of
from gradviz.backends.jax.state import FirstValues
from gradviz.backends.jax.targets import is_of_another_framework, wrt_leaves
from gradviz.backends.jax.trees import parameter_leaves
from gradviz.backends.jax.watching import contexts
from gradviz.backends.jax.watching.bare_loops import LOOPS, BareLoop, as_jitted_call
from gradviz.backends.jax.watching.bindings import Bindings
from gradviz.backends.jax.watching.jitted_calls import JittedCalls
from gradviz.backends.jax.watching.layer_types import layer_types
from gradviz.backends.jax.watching.naming import GradientNames
from gradviz.backends.jax.watching.outlet import Outlet
from gradviz.backends.jax.watching.readings import Evidence
from gradviz.backends.jax.watching.tapped_functions import JitCall, TappedFunctions
from gradviz.backends.jax.watching.taps import Taps
from gradviz.backends.jax.watching.weights import Update, Weights
from gradviz.errors import WrongStateError
from gradviz.record.cpython.patches import Patches
from gradviz.record.readings import Reading, StepCall


class JaxGuard:
    """Lives as long as its watcher. Arrays never change, so undoing a step means binding the old ones again."""

    def __init__(self, wrt: object, names: Callable[[], Mapping[str, object]]) -> None:
        shapes = {path: shape_of(leaf) for path, leaf in parameter_leaves(wrt)}
        self._naming = GradientNames(shapes)
        self._empty_wrt = None if shapes else wrt
        self._names = names
        self._variables = FirstValues()
        self._weights = Weights()
        self._calls = JittedCalls(self._weights, self._variables.save)
        self._bindings: Bindings | None = None
        self._in_library = False
        self._knows_the_step = False
        self._may_skip = False  # it may be decided after the pass whether an update is made

    @contextmanager
    def around(self, call: StepCall, reading: Reading) -> Iterator[None]:
        if not _is_eager():
            raise WrongStateError("A watcher cannot run inside jit, scan, grad or vmap: write watch(jax.jit(step)).")
        self._bindings = Bindings([call.function, *call.args, *call.kwargs.values()], depth=1)
        self._tapped = _tapped_functions(get_ident())
        self._evidence = Evidence(reading, self._tapped.outlet, self._naming, self._weights, self._note_pass)
        self._taps = Taps(self._tapped.outlet, reading, self._after_pass)
        try:
            with Patches() as patches, contexts.tapping():
                self._variables.watch(patches, _is_eager)
                patches.wrap(jax.Ref, "__setitem__", self._write_reference)
                self._taps.install(patches)
                self._weights.watch_sums(patches, self._eager_update)
                internals.intercept_jit(patches, self._jit)
                for name in LOOPS:
                    internals.wrap_body(patches, name, partial(self._loop, name))
                for name in ("cond", "switch"):
                    internals.wrap_body(patches, name, self._branch)
                yield
        finally:
            self._evidence.close()
            self._knows_the_step |= reading.has_pass
            self._may_skip |= self._evidence.chances_to_skip > 0
        if reading.is_sampled and reading.norms:
            reading.layer_types = layer_types(reading.norms, [*call.args, *self._names().values()])

    def undo(self, call: StepCall) -> None:
        assert self._bindings is not None
        self._variables.go_back()
        self._bindings.restore()
        self._calls.expect_a_fix()

    def accept(self) -> None:
        self._variables.clear()
        self._bindings = None

    def team(self) -> None:
        """Give no team: processes that share a computation all get its results, and so the same reading."""

    def _jit(self, trace: Any, function: Any, options: Any, args: Any, kwargs: Any) -> Any:
        """Take over a call of the user's jitted function. Any other goes on to JAX's `trace`."""
        module = getattr(function, "__module__", None) or ""
        is_own = module.startswith(__package__) and not isinstance(function, BareLoop)  # a copy, or the measuring
        if is_own or not contexts.is_tapping():
            return trace(function, options, args, kwargs)
        if internals.is_library_function(function) and not internals.donates(options):
            return self._library_jit(trace, function, options, args, kwargs)
        call, is_differentiated = JitCall(function, options, args, kwargs), self._taps.is_differentiating
        if internals.eager_levels(internals.EVAL_TRACE) is None:  # inside a tapped function, a loop or a branch
            return internals.Returned(self._tapped.call(call, is_differentiated)[0]), []
        result, updates = self._calls.run(call, self._tapped, self._evidence, is_differentiated)
        if updates and not self._evidence.reading.has_pass:
            self._evidence.reading.note_update()
        self._end_a_bad_step(has_updated=bool(updates))
        return internals.Returned(result), []

    def _library_jit(self, trace: Any, function: Any, options: Any, args: Any, kwargs: Any) -> Any:
        """Show the taps a call of one of JAX's own functions, but not the calls that it makes in turn."""
        if not self._in_library:
            self._taps.library_call(function, args)
        was_inside, self._in_library = self._in_library, True
        try:
            return trace(function, options, args, kwargs)
        finally:
            self._in_library = was_inside

    def _loop(self, name: str, original: Any, *args: Any, **kwargs: Any) -> Any:
        """Send a loop outside any `jit` the way of a jitted call."""
        is_bare = contexts.is_tapping() and _is_eager() and not internals.is_jit_disabled()
        call = as_jitted_call(name, args, kwargs) if is_bare else None
        return original(*args, **kwargs) if call is None else call()

    def _branch(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        """Take in a pass that ran under a branch while the code that called it is still on the stack."""
        result = original(*args, **kwargs)
        if contexts.is_tapping():
            self._end_a_bad_step(has_updated=False)
        return result

    def _write_reference(self, original: Any, reference: Any, *rest: Any) -> None:
        if _is_eager():
            self._variables.save(reference)
        original(reference, *rest)

    def _note_pass(self) -> None:
        """Tell the reading. A `wrt` without parameters is refused only now that it is known to be meant for JAX."""
        if self._empty_wrt is not None and not is_of_another_framework(self._empty_wrt):
            wrt_leaves(self._empty_wrt)
        self._evidence.reading.note_pass()

    def _after_pass(self) -> None:
        self._end_a_bad_step(has_updated=False)

    def _eager_update(self, updates: Sequence[Update]) -> None:
        self._evidence.reading.note_update()
        self._evidence.read()
        self._weights.judge(updates, self._evidence.reading)
        self._end_a_bad_step(has_updated=True)

    def _end_a_bad_step(self, has_updated: bool) -> None:
        """Abort a bad training step before the code stores its results, perhaps where `undo` does not look."""
        if not _is_eager():
            return
        self._evidence.read()
        reading = self._evidence.reading
        is_decided = has_updated or (self._knows_the_step and not self._may_skip)
        is_spoilt = reading.bad_weight or reading.bad_state
        if is_decided and (is_spoilt or reading.bad_loss or (reading.bad_gradient and reading.loss_scale is None)):
            reading.abort()


@cache
def _tapped_functions(thread: int) -> TappedFunctions:
    """Give the tapped copies that all watchers of a thread share."""
    return TappedFunctions(Outlet())


def _is_eager() -> bool:
    return internals.current_trace() is internals.EVAL_TRACE
