"""Following the lines of a few functions while all other code runs at full speed, and no code is changed.

From Python 3.12 on, `sys.monitoring` does just that. Python 3.11 has only the trace function, which slows every call.
There it is switched off for the length of each call that leads to no followed function.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from functools import partial
from threading import get_ident
from types import CodeType, FrameType, FunctionType, MethodType
from typing import Any, Protocol

_OUTLIVES_ITS_CALL = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


class Listener(Protocol):
    """What is told of the followed frames, in the thread that made the follower. What it raises is raised in them."""

    def on_reach(self, frame: FrameType) -> None:
        """The frame is about to begin a line or, in a fine line, any instruction."""

    def on_leave(self, frame: FrameType) -> None:
        """The frame returns, yields or is left by an exception."""


class Follower(Protocol):
    def follow(self, frame: FrameType, callers: Iterable[FrameType], fine_lines: Collection[int]) -> None:
        """Follow a running frame, and each later call of its function from the same callers."""

    def catch_up(self) -> bool:
        """Make sure that the next line is told of, and say whether all lines so far have been."""

    def stay_awake(self, is_unwinding: bool) -> None:
        """Prepare for the running frames to outlive their calls, as they do in a list or in a traceback."""

    def close(self) -> None:
        """Stop following."""


def make_follower(listener: Listener) -> Follower:
    return _ByMonitoring(listener) if sys.version_info >= (3, 12) else _ByTracing(listener)


class _ByMonitoring:
    def __init__(self, listener: Listener) -> None:
        self._listener = listener
        self._thread = get_ident()
        self._api: Any = vars(sys)["monitoring"]
        self._tool: int | None = None
        self._followed: dict[int, tuple[CodeType, set[int]]] = {}  # with its fine lines, by the code's id

    def follow(self, frame: FrameType, callers: Iterable[FrameType], fine_lines: Collection[int]) -> None:
        api, events, code = self._api, self._api.events, frame.f_code
        if self._tool is None:
            self._tool = self._take_tool()
            for event, callback in self._callbacks().items():
                api.register_callback(self._tool, event, callback)
            api.set_events(self._tool, events.PY_UNWIND)  # which cannot be asked for one function alone
        self._followed.setdefault(id(code), (code, set()))[1].update(fine_lines)
        # Python 3.13 forgets a tool's instruction events when a second tool, such as a debugger, first joins it.
        second = self._take_tool()
        api.set_local_events(second, code, events.LINE)
        api.set_local_events(self._tool, code, events.LINE | events.INSTRUCTION | events.PY_RETURN | events.PY_YIELD)
        api.set_local_events(second, code, 0)
        api.free_tool_id(second)
        api.restart_events()

    def catch_up(self) -> bool:
        return True

    def stay_awake(self, is_unwinding: bool) -> None:
        """It never sleeps."""

    def close(self) -> None:
        if self._tool is not None:
            self._api.set_events(self._tool, 0)
            for code, _ in self._followed.values():
                self._api.set_local_events(self._tool, code, 0)
            for event in self._callbacks():
                self._api.register_callback(self._tool, event, None)
            self._api.free_tool_id(self._tool)
        self._tool, self._followed = None, {}

    def _take_tool(self) -> int:
        tool = next(number for number in (4, 3, 5, 2, 1, 0) if self._api.get_tool(number) is None)
        self._api.use_tool_id(tool, "gradviz")
        return tool

    def _callbacks(self) -> dict[int, Callable[..., object]]:
        events = self._api.events
        on_leave = dict.fromkeys((events.PY_RETURN, events.PY_YIELD, events.PY_UNWIND), self._on_leave)
        return {events.LINE: self._on_line, events.INSTRUCTION: self._on_instruction, **on_leave}

    def _on_line(self, code: CodeType, line: int) -> None:
        if get_ident() == self._thread and id(code) in self._followed and line not in self._followed[id(code)][1]:
            self._listener.on_reach(sys._getframe(1))

    def _on_instruction(self, code: CodeType, offset: int) -> object:
        frame = sys._getframe(1)
        if get_ident() != self._thread or id(code) not in self._followed:
            return None
        if frame.f_lineno not in self._followed[id(code)][1]:
            return self._api.DISABLE
        self._listener.on_reach(frame)
        return None

    def _on_leave(self, code: CodeType, offset: int, result: object) -> None:
        if id(code) in self._followed and get_ident() == self._thread:
            self._listener.on_leave(sys._getframe(1))


class _ByTracing:
    """Leaves a debugger's trace function in place, and passes its events on. A native one is put aside meanwhile."""

    def __init__(self, listener: Listener) -> None:
        self._listener = listener
        self._thread = get_ident()
        self._put_aside: Any = None
        self._fine_lines: dict[int, set[int]] = {}  # by the id of a followed function's code
        self._traced: dict[int, CodeType] = {}  # the functions whose calls are looked at, by id
        self._skipped: tuple[int, CodeType] | None = None  # the call for which tracing is off, with its frame's id
        self._is_unwinding = False

    def follow(self, frame: FrameType, callers: Iterable[FrameType], fine_lines: Collection[int]) -> None:
        self._fine_lines.setdefault(id(frame.f_code), set()).update(fine_lines)
        self._traced |= {id(each.f_code): each.f_code for each in (frame, *callers)}
        self._hold(id(frame))

    def catch_up(self) -> bool:
        self._is_unwinding = False
        if self._skipped is None:
            if sys.gettrace() is not None:  # else an interrupt has switched it off, or nothing is followed yet
                return True
        elif running_frame(self._skipped[0]) is not None:
            return True
        else:  # something keeps its frames, so its end cannot be seen
            self._traced[id(self._skipped[1])] = self._skipped[1]
        self._resume()
        return False

    def stay_awake(self, is_unwinding: bool) -> None:
        self._is_unwinding = is_unwinding
        self._resume()

    def close(self) -> None:
        was_following, self._fine_lines, self._traced, self._skipped = bool(self._fine_lines), {}, {}, None
        if was_following and sys.gettrace() in (None, self._on_call):
            sys.settrace(self._put_aside)
        frame: FrameType | None = sys._getframe() if was_following else None
        while frame is not None:
            if isinstance(tracer := frame.f_trace, _Tracer) and tracer.owner is self:
                frame.f_trace, frame.f_trace_opcodes = tracer.other, False
            frame = frame.f_back

    def _hold(self, frame_id: int) -> None:
        """Trace the frame if it is still running. Python drops a tracer that raises, and a debugger replaces it."""
        frame = running_frame(frame_id)
        if frame is not None and id(frame.f_code) in self._fine_lines:
            if not isinstance(frame.f_trace, _Tracer) or frame.f_trace.on_event is None:
                frame.f_trace = self._tracer_for(frame)
            frame.f_trace_opcodes = True
            self._resume()

    def _tracer_for(self, frame: FrameType) -> _Tracer:
        other = None if isinstance(frame.f_trace, _Tracer) else frame.f_trace
        return _Tracer(self, partial(self._hold, id(frame)), self._on_event, other if _is_in_python(other) else None)

    def _resume(self) -> None:
        if self._fine_lines and get_ident() == self._thread:
            self._skipped = None
            if not _is_in_python(tracer := sys.gettrace()):
                self._put_aside = tracer or self._put_aside
                sys.settrace(self._on_call)

    def _on_call(self, frame: FrameType, event: str, argument: object) -> Any:
        code = frame.f_code
        if id(code) in self._fine_lines:
            return None if isinstance(frame.f_trace, _Tracer) else self._tracer_for(frame)
        if id(code) not in self._traced and _can_be_skipped(code) and not self._is_unwinding:
            self._skipped = skipped = id(frame), code
            frame.f_trace = _Tracer(self, partial(self._end_skip, skipped))
            sys.settrace(None)
        return None

    def _end_skip(self, skipped: tuple[int, CodeType]) -> None:
        if self._skipped is skipped:
            self._resume()

    def _on_event(self, frame: FrameType, event: str) -> None:
        if (fine_lines := self._fine_lines.get(id(frame.f_code))) is None:
            return
        if event == "return":
            self._listener.on_leave(frame)
        elif event != "exception":
            frame.f_trace_opcodes = frame.f_lineno in fine_lines
            if frame.f_trace_opcodes == (event == "opcode"):
                self._listener.on_reach(frame)


@dataclass(slots=True)
class _Tracer:
    """A frame's trace function, which acts when it is freed: as the call ends, or as it is taken from the frame."""

    owner: _ByTracing
    on_freed: Callable[[], object]
    on_event: Callable[[FrameType, str], None] | None = None
    other: Any = None  # a debugger's

    def __call__(self, frame: FrameType, event: str, argument: object) -> None:
        if self.other is not None and event != "opcode":
            self.other = self.other(frame, event, argument) or self.other
        if self.on_event is not None:
            self.on_event(frame, event)

    def __del__(self) -> None:
        self.on_freed()


def _can_be_skipped(code: CodeType) -> bool:
    """Say whether the end of a call will be seen, and by no debugger that it starts."""
    return not code.co_flags & _OUTLIVES_ITS_CALL and "set_trace" not in (code.co_name, *code.co_names)


def _is_in_python(tracer: object) -> bool:
    """Say whether it is a trace function under which each frame's own is called."""
    return isinstance(tracer, FunctionType | MethodType | partial)


def running_frame(frame_id: int) -> FrameType | None:
    """Find a frame on this thread's stack by its id."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and id(frame) != frame_id:
        frame = frame.f_back
    return frame
