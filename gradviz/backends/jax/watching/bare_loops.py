"""A `scan` or `while_loop` outside any `jit`, which is watched like a call of a jitted function."""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import jax

# For each loop: the parameter that takes its body, and those that take arrays.
LOOPS = {"scan": ("f", ("init", "xs")), "while_loop": ("body_fun", ("init_val",))}
_BY_BODY: weakref.WeakKeyDictionary[Any, dict[object, Any]] = weakref.WeakKeyDictionary()


class BareLoop:
    """A loop as a function of its arrays. Only its copies are jitted, since `jit` might make it round otherwise."""

    def __init__(self, name: str, body: Callable[..., Any], settings: Mapping[str, Any]) -> None:
        self._name = name
        self._find_body = weakref.ref(body)  # it must not keep its own key alive
        self._settings = settings

    def __call__(self, arrays: Mapping[str, Any]) -> Any:
        body_name, _ = LOOPS[self._name]
        return getattr(jax.lax, self._name)(**{body_name: self._find_body()}, **self._settings, **arrays)


def as_jitted_call(name: str, args: Any, kwargs: Any) -> Callable[[], Any] | None:
    """Turn a call of a loop into one of a jitted `BareLoop`. None if its body or settings cannot be a cache's key."""
    body_name, array_names = LOOPS[name]
    try:
        settings = dict(inspect.signature(getattr(jax.lax, name)).bind(*args, **kwargs).arguments)
        body = settings.pop(body_name)
        arrays = {each: settings.pop(each) for each in array_names if each in settings}
        known, key = _BY_BODY.setdefault(body, {}), (name, *settings.items())
        if key not in known:
            known[key] = jax.jit(BareLoop(name, body, settings))
    except TypeError:
        return None
    return lambda: known[key](arrays)
