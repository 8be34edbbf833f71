"""The part of the key of JAX's caches that keeps what was traced with taps apart from the user's own traces."""

from __future__ import annotations

from contextlib import AbstractContextManager
from itertools import count
from threading import get_ident
from typing import NamedTuple

import jax

_CONTEXT = jax.make_user_context()
_PROBES = count()


class _Tapping(NamedTuple):
    thread: int
    is_copy: bool
    reads_only_losses: bool


def tapping(is_copy: bool = False, reads_only_losses: bool = False) -> AbstractContextManager[object]:
    """Give a context in which hooks act. All watchers of a thread share it, so a new one compiles nothing anew.

    `is_copy` is for a function that runs beside the user's call, and not in its place.
    """
    return _CONTEXT(_Tapping(get_ident(), is_copy, reads_only_losses))  # type: ignore[no-any-return]


def is_tapping() -> bool:
    return isinstance(_CONTEXT.value, _Tapping)


def is_tapping_everything() -> bool:
    return is_tapping() and not _CONTEXT.value.reads_only_losses


def is_copying() -> bool:
    return is_tapping() and bool(_CONTEXT.value.is_copy)


def as_unwatched() -> AbstractContextManager[object]:
    """Give the context in which a jitted function finds the very trace and executable that it has without a watcher."""
    return _CONTEXT(None)  # type: ignore[no-any-return]


def afresh() -> AbstractContextManager[object]:
    """Give a context without hooks in which nothing has been traced yet."""
    return _CONTEXT(next(_PROBES))  # type: ignore[no-any-return]
