"""Ending the checked code early, also where it catches every exception and tries again."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from types import FrameType
from typing import Any

from gradviz.record.cpython.bytecode import is_jumping_back


class Halt(BaseException):
    """Ends the checked code early. No `except Exception` of the user's can catch it."""


def is_unwinding() -> bool:
    """Whether the running code is a `finally`, an `except` or an `__exit__` that a Halt has led to."""
    error = sys.exception()
    while error is not None and not isinstance(error, Halt):
        error = error.__context__
    return error is not None


class LoopBreaker:
    """Raises Halt where a loop is about to go round again, which is outside any `try` in its body.

    That takes the thread's trace function from a debugger or a coverage tool, so it is only for code that has
    swallowed a Halt, and lasts only until that code has ended.
    """

    def __init__(self, tracer: Callable[[FrameType, str, object], None] | None = None) -> None:
        """`tracer` is told of each instruction, and may raise something else or at other loops."""
        self._tracer = tracer or _halt_at_a_jump_back
        self._frames: dict[FrameType, tuple[Any, bool]] = {}  # with how they were traced
        self._outer_tracer: Any = None

    def break_loops_in(self, frames: Sequence[FrameType]) -> None:
        if not self._frames:
            self._outer_tracer = sys.gettrace()
        for frame in frames:
            if frame not in self._frames:
                self._frames[frame] = frame.f_trace, frame.f_trace_opcodes
                self._trace(frame)

    def close(self) -> None:
        frames, self._frames = self._frames, {}
        for frame, (tracer, traces_opcodes) in frames.items():
            frame.f_trace, frame.f_trace_opcodes = tracer, traces_opcodes
        if frames:
            sys.settrace(self._outer_tracer)

    def _trace(self, frame: FrameType) -> None:
        if frame not in self._frames:
            return
        # Python drops a tracer that raises, and stops tracing. An outer loop may swallow that Halt too.
        tracer = partial(self._tracer)
        weakref.finalize(tracer, self._trace, frame).atexit = False
        frame.f_trace_opcodes, frame.f_trace = True, tracer
        sys.settrace(_ignore_new_frames)


def _halt_at_a_jump_back(frame: FrameType, event: str, argument: object) -> None:
    if event == "opcode" and is_jumping_back(frame) and not is_unwinding():
        raise Halt


def _ignore_new_frames(frame: FrameType, event: str, argument: object) -> None:
    return None
