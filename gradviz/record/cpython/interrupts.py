"""Ctrl-C and a notebook's Stop button wait while gradviz patches, unpatches or puts something back.

Python can raise KeyboardInterrupt at the start of any function, also of a `with` block's `__exit__`, so no flag that a
clean-up sets for itself comes early enough. The signal's handler reads the stack instead: it holds the interrupt back
while a context of gradviz's is being entered or left. So clean-up code belongs in a context, not in a `finally`.
"""

from __future__ import annotations

import contextlib
import signal
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any, TypeVar

from gradviz.paths import is_own_file

T = TypeVar("T")
_PROTECTED_FUNCTIONS = frozenset({"__enter__", "__exit__", "__del__", "enter_context", "uninterrupted"})


class _Handler:
    def __init__(self) -> None:
        self.outer: Any = None  # the handler that this one stands in for
        self.is_waiting = False

    def __call__(self, number: int, frame: FrameType | None) -> None:
        self.is_waiting = _is_protected(frame)
        if not self.is_waiting:
            self.outer(number, frame)


_HANDLER = _Handler()


class Careful:
    """A context in which interrupts wait for clean-ups. One that is still waiting at its end is raised there."""

    def __enter__(self) -> None:
        self._is_in_charge = False
        if _is_main_thread() and _HANDLER.outer is None and callable(outer := signal.getsignal(signal.SIGINT)):
            try:
                _HANDLER.outer = outer
                signal.signal(signal.SIGINT, _HANDLER)
            except KeyboardInterrupt:
                _HANDLER.outer = None
                raise
            self._is_in_charge = True

    def __exit__(self, *exception: object) -> None:
        if not self._is_in_charge:
            return
        outer, _HANDLER.outer = _HANDLER.outer, None
        try:
            signal.signal(signal.SIGINT, outer)
        finally:
            was_waiting, _HANDLER.is_waiting = _HANDLER.is_waiting, False
        if was_waiting:
            outer(signal.SIGINT, None)


def uninterrupted(action: Callable[[], T]) -> T:
    """Run to its end a clean-up that is no context's exit."""
    return action()


def raise_if_waiting() -> None:
    """Let through an interrupt that was held back, if the clean-up is over."""
    if _HANDLER.is_waiting and _is_main_thread():
        _HANDLER(signal.SIGINT, sys._getframe())


def reclaim() -> None:
    """Take the signal back from the checked code, since trainers install handlers of their own."""
    if _HANDLER.outer is not None and _is_main_thread():
        signal.signal(signal.SIGINT, _HANDLER)


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _is_protected(frame: FrameType | None) -> bool:
    """Whether a context is being entered or left that gradviz either wrote or uses."""
    is_in_context_method = False
    while frame is not None:
        code = frame.f_code
        is_in_context_method |= code.co_name in _PROTECTED_FUNCTIONS
        if is_in_context_method and is_own_file(code.co_filename):
            return True
        if code.co_name not in _PROTECTED_FUNCTIONS and code.co_filename != contextlib.__file__:
            is_in_context_method = False
        frame = frame.f_back
    return False
