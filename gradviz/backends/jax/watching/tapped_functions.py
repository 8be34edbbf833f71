"""Copies of jitted functions that return what the taps read. They keep the code and options, and donate nothing."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax

from gradviz.backends.jax import internals
from gradviz.backends.jax.watching import contexts
from gradviz.backends.jax.watching.labels import Places
from gradviz.backends.jax.watching.outlet import Outlet

tree = jax.tree_util


class JitCall(NamedTuple):
    """A call of a jitted function."""

    function: Any
    options: Any
    args: Any
    kwargs: Any

    def leaves(self) -> list[Any]:
        return list(tree.tree_leaves((self.args, self.kwargs)))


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
        result, passes, _ = self._run(call, variant, with_result=True)
        for places in passes:
            self.outlet.note(places.origin(call.leaves(), tree.tree_leaves(result)))
        return result, passes

    def beside(self, call: JitCall, variant: object) -> tuple[tuple[Places, ...], bool]:
        """Call a copy that computes only what the taps read. Gives its passes, and whether it has any tap."""
        with contexts.copying():
            return self._run(call, variant, with_result=False)[1:]

    def _run(self, call: JitCall, variant: object, with_result: bool) -> tuple[Any, tuple[Places, ...], bool]:
        variants = self._by_function.setdefault(call.function, {})
        if (variant, with_result) not in variants:
            variants[variant, with_result] = _Tapped(self._also_returning_taps(call.function, with_result))
        tapped = variants[variant, with_result]
        if tapped.options is not call.options:
            tapped.options = call.options
            tapped.compiled = internals.jit_with_second_result(tapped.python, call.options, with_result)
        result, (sent, passes) = tapped.compiled(*call.args, **call.kwargs)
        for label, array in sent:
            self.outlet.send(label, array)
        return result, passes, bool(sent or passes)

    def _also_returning_taps(self, function: Any, with_result: bool) -> Callable[..., Any]:
        find = weakref.ref(function)  # the tapped function must not keep its own key alive

        def tapped(*args: Any, **kwargs: Any) -> Any:
            original: Any = find()
            inputs = tree.tree_leaves((args, kwargs))
            with self.outlet.collecting() as (sent, origins):
                result = original(*args, **kwargs)
            passes = tuple(origin.places(inputs, tree.tree_leaves(result)) for origin in origins)
            return result if with_result else None, (sent, passes)

        tapped.__name__ = getattr(function, "__name__", "step")
        return tapped
