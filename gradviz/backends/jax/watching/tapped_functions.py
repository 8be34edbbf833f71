"""Copies of jitted functions that return what the taps read. They keep the code and options, and donate nothing."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax

from gradviz.backends.jax import internals
from gradviz.backends.jax.watching import contexts
from gradviz.backends.jax.watching.bare_loops import BareLoop
from gradviz.backends.jax.watching.labels import Places
from gradviz.backends.jax.watching.outlet import Outlet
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
        result, passes, _ = self._run(call, variant, has_result=True)
        for places in passes:
            self.outlet.note(places.origin(call.leaves(), tree.tree_leaves(result)))
        return result, passes

    def beside(
        self, call: JitCall, variant: object, reads_only_losses: bool = False
    ) -> tuple[tuple[Places, ...], bool]:
        """Call a copy that computes only what the taps read. Gives its passes, and whether it has any tap."""
        with contexts.tapping(is_copy=True, reads_only_losses=reads_only_losses):
            return self._run(call, variant, has_result=False)[1:]

    def trace_losses(self, call: JitCall, variant: object) -> Any:
        """Give the function's jaxpr, with a tap on each loss."""
        with contexts.tapping(is_copy=True, reads_only_losses=True):
            return self._jitted(call, variant, has_result=True).trace(*call.args, **call.kwargs).jaxpr.jaxpr

    def _run(self, call: JitCall, variant: object, has_result: bool) -> tuple[Any, tuple[Places, ...], bool]:
        result, (sent, passes) = self._jitted(call, variant, has_result)(*call.args, **call.kwargs)
        for label, array in sent:
            self.outlet.send(label, array)
        return result, passes, bool(sent or passes)

    def _jitted(self, call: JitCall, variant: object, has_result: bool) -> Any:
        variants = self._by_function.setdefault(call.function, {})
        if (variant, has_result) not in variants:
            variants[variant, has_result] = _Tapped(self._also_returning_taps(call.function, has_result))
        tapped = variants[variant, has_result]
        if tapped.options is not call.options:
            tapped.options = call.options
            tapped.compiled = internals.jit_with_second_result(tapped.python, call.options, has_result)
        return tapped.compiled

    def _also_returning_taps(self, function: Any, has_result: bool) -> Callable[..., Any]:
        find = weakref.ref(function)  # the tapped function must not keep its own key alive

        def tapped(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
            original: Any = find()
            inputs, randomness = tree.tree_leaves((args, kwargs)), HostRandomness()
            with self.outlet.collecting() as (sent, origins):
                result = original(*args, **kwargs)
            if contexts.is_copying():
                randomness.restore()  # code may draw numbers while it is traced
            passes = tuple(origin.places(inputs, tree.tree_leaves(result)) for origin in origins)
            return result if has_result else None, (sent, passes)

        tapped.__name__ = getattr(function, "__name__", "step")
        return tapped
