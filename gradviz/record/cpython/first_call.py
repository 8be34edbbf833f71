"""Hearing of the first call of a function, without replacing it under any of its names."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable
from types import FrameType

_MOST_EVENTS = 100_000  # a profile function slows all code, so it listens for only some hundredths of a second


class FirstCall:
    """Acts when the function is first called in this thread, if that is soon.

    It hears nothing while a profiler runs, nor a compiled function that runs no Python.
    """

    def __init__(self, function: object, act: Callable[[], object]) -> None:
        while isinstance(function, functools.partial):
            function = function.func
        inner = inspect.unwrap(function)  # type: ignore[arg-type]
        self._owner = getattr(function, "__self__", function)
        # A method's code is shared, so such a call counts only on this very object.
        self._method = getattr(function if inspect.ismethod(function) else type(function).__call__, "__code__", None)
        self._code = inner.__code__ if inspect.isfunction(inner) and not inspect.ismethod(function) else None
        self._act = act
        self._events_left = _MOST_EVENTS

    def listen(self) -> None:
        if sys.getprofile() is None:
            sys.setprofile(self._on_event)

    def close(self) -> None:
        if sys.getprofile() == self._on_event:
            sys.setprofile(None)

    def _on_event(self, frame: FrameType, event: str, argument: object) -> None:
        self._events_left -= 1
        if event == "call" and self._is_of_function(frame):
            self.close()
            self._act()
        elif not self._events_left:
            self.close()

    def _is_of_function(self, frame: FrameType) -> bool:
        code = frame.f_code
        if code is self._method and code.co_argcount:
            return frame.f_locals.get(code.co_varnames[0]) is self._owner
        return code is self._code
