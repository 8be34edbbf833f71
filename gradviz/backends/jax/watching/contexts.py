"""The part of the key of JAX's caches that keeps what was traced with taps apart from the user's own traces."""

from __future__ import annotations

from contextlib import AbstractContextManager
from itertools import count
from threading import get_ident

import jax

_CONTEXT = jax.make_user_context()
_PROBES = count(-1, -1)


def tapping() -> AbstractContextManager[object]:
    """Give the context in which hooks act. All watchers of a thread share it, so a new one compiles nothing anew."""
    return _CONTEXT(get_ident())  # type: ignore[no-any-return]


def is_tapping() -> bool:
    return bool(_CONTEXT.value == get_ident())


def as_unwatched() -> AbstractContextManager[object]:
    """Give the context in which a jitted function finds the very trace and executable that it has without a watcher."""
    return _CONTEXT(None)  # type: ignore[no-any-return]


def afresh() -> AbstractContextManager[object]:
    """Give a context without hooks in which nothing has been traced yet."""
    return _CONTEXT(next(_PROBES))  # type: ignore[no-any-return]
