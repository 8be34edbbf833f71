"""Copies of jitted functions that return what the taps read. They keep the code and options, and donate nothing."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NamedTuple

import jax

from gradviz.backends.jax import internals
from gradviz.backends.jax.watching import contexts
from gradviz.backends.jax.watching.bare_loops import BareLoop
from gradviz.backends.jax.watching.labels import Places
from gradviz.backends.jax.watching.outlet import Outlet
from gradviz.backends.jax.watching.tails import with_tail_apart
from gradviz.record.rehearsal.state import HostRandomness

tree = jax.tree_util


class JitCall(NamedTuple):
    """A call of a jitted function."""

    function: Any
    options: Any
    args: Any
    kwargs: Any

    def leaves(self) -> list[Any]:
        return list(tree.tree_leaves((self.args, self.kwargs)))

    def as_written(self) -> Any:
        """Give the function as the code runs it when it is not watched, but without donation."""
        is_bare = isinstance(self.function, BareLoop)
        return self.function if is_bare else internals.jit_without_donation(self.function, self.options)


class _Form(Enum):
    """What a copy returns."""

    WHOLE = auto()  # the function's result, and what the taps read
    ONLY_TAPS = auto()
    TWIN = auto()  # as `WHOLE`, with the taps' ops kept apart from the function's own


@dataclass(slots=True)
class _Tapped:
    python: Callable[..., Any]
    options: Any = None  # of the user's jit
    compiled: Any = None


class TappedFunctions:
    """A function has one copy for each `variant`, which says what is tapped in it."""

    def __init__(self, outlet: Outlet) -> None:
        self.outlet = outlet
        self._by_function: weakref.WeakKeyDictionary[Any, dict[object, _Tapped]] = weakref.WeakKeyDictionary()

    def call(self, call: JitCall, variant: object) -> tuple[Any, tuple[Places, ...]]:
        """Call the copy in place of the function. Gives its result, and its passes."""
        result, passes, _ = self._run(call, variant, _Form.WHOLE)
        for places in passes:
            self.outlet.note(places.origin(call.leaves(), tree.tree_leaves(result)))
        return result, passes

    def beside(
        self, call: JitCall, variant: object, reads_only_losses: bool = False
    ) -> tuple[tuple[Places, ...], bool]:
        """Call a copy that computes only what the taps read. Gives its passes, and whether it has any tap."""
        with contexts.tapping(is_copy=True, reads_only_losses=reads_only_losses):
            return self._run(call, variant, _Form.ONLY_TAPS)[1:]

    def twin(self, call: JitCall, variant: object) -> Any:
        """Call the twin in place of the function, and give its result. That is a copy which reads only the losses."""
        with contexts.tapping(reads_only_losses=True):
            return self._run(call, variant, _Form.TWIN)[0]

    def trace_twin(self, call: JitCall, variant: object) -> Any:
        """Give the twin as a `jax.stages.Traced`, without running it."""
        with contexts.tapping(reads_only_losses=True):
            return self._jitted(call, variant, _Form.TWIN).trace(*call.args, **call.kwargs)

    def trace_losses(self, call: JitCall, variant: object) -> Any:
        """Give the function's jaxpr, with a tap on each loss."""
        with contexts.tapping(is_copy=True, reads_only_losses=True):
            return self._jitted(call, variant, _Form.WHOLE).trace(*call.args, **call.kwargs).jaxpr.jaxpr

    def _run(self, call: JitCall, variant: object, form: _Form) -> tuple[Any, tuple[Places, ...], bool]:
        result, (sent, passes) = self._jitted(call, variant, form)(*call.args, **call.kwargs)
        for label, array in sent:
            self.outlet.send(label, array)
        return result, passes, bool(sent or passes)

    def _jitted(self, call: JitCall, variant: object, form: _Form) -> Any:
        variants = self._by_function.setdefault(call.function, {})
        if (variant, form) not in variants:
            variants[variant, form] = _Tapped(self._also_returning_taps(call.function, form))
        tapped = variants[variant, form]
        if tapped.options is not call.options:
            tapped.options = call.options
            tapped.compiled = internals.jit_with_second_result(tapped.python, call.options, form is not _Form.ONLY_TAPS)
        return tapped.compiled

    def _also_returning_taps(self, function: Any, form: _Form) -> Callable[..., Any]:
        find = weakref.ref(function)  # the tapped function must not keep its own key alive

        def collect(args: Any, kwargs: Any) -> tuple[Any, Any]:
            original: Any = find()
            inputs, randomness = tree.tree_leaves((args, kwargs)), HostRandomness()
            with self.outlet.collecting() as (sent, origins):
                result = original(*args, **kwargs)
            if contexts.is_copying() or form is _Form.TWIN:
                randomness.restore()  # code may draw numbers while it is traced
            passes = tuple(origin.places(inputs, tree.tree_leaves(result)) for origin in origins)
            return None if form is _Form.ONLY_TAPS else result, (sent, passes)

        def tapped(*args: Any, **kwargs: Any) -> Any:
            return with_tail_apart(lambda: collect(args, kwargs)) if form is _Form.TWIN else collect(args, kwargs)

        tapped.__name__ = getattr(function, "__name__", "step")
        return tapped
