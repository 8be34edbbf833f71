"""The part of the key of JAX's caches that keeps what was traced with taps apart from the user's own traces."""

from __future__ import annotations

from contextlib import AbstractContextManager
from itertools import count
from threading import get_ident

import jax

_CONTEXT = jax.make_user_context()
_IN_PLACE, _BESIDE = range(2)
_PROBES = count()


def tapping() -> AbstractContextManager[object]:
    """Give the context in which hooks act. All watchers of a thread share it, so a new one compiles nothing anew."""
    return _CONTEXT((get_ident(), _IN_PLACE))  # type: ignore[no-any-return]


def is_tapping() -> bool:
    return isinstance(_CONTEXT.value, tuple)


def copying() -> AbstractContextManager[object]:
    """Give the context of a copy that runs beside the user's call. Hooks act there too."""
    return _CONTEXT((get_ident(), _BESIDE))  # type: ignore[no-any-return]


def is_copying() -> bool:
    return bool(_CONTEXT.value == (get_ident(), _BESIDE))


def as_unwatched() -> AbstractContextManager[object]:
    """Give the context in which a jitted function finds the very trace and executable that it has without a watcher."""
    return _CONTEXT(None)  # type: ignore[no-any-return]


def afresh() -> AbstractContextManager[object]:
    """Give a context without hooks in which nothing has been traced yet."""
    return _CONTEXT(next(_PROBES))  # type: ignore[no-any-return]
