"""Where autograd was switched off or a tensor stopped, and by which line."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import TYPE_CHECKING, Any

import paddle

from gradviz.backends.frames import is_user_file
from gradviz.backends.log import Log
from gradviz.backends.paddle import internals
from gradviz.backends.paddle.elements import Boundary
from gradviz.backends.patches import Patches
from gradviz.trace.source import Stack

if TYPE_CHECKING:
    from gradviz.backends.run import Run

_BEFORE_THE_RUN = Boundary("set_grad_enabled", None)
_ONLY_SWITCHES = frozenset(
    {"__enter__", "__init__", "__impl__", "__call__", "_decorate_function", "_set_grad_enabled", "wrapper"}
    | {"_switch_tracer_mode_guard_", "trainable", "requires_grad", "requires_grad_", "__setattr__"}
)
_FRAMES_TO_DECORATOR = 6


class Boundaries:
    def __init__(self, run: Run, log: Log) -> None:
        self._run = run
        self._log = log
        self._switched: Boundary | None = _BEFORE_THE_RUN  # None: Paddle itself did it, and will make up for it
        self._is_on = paddle.is_grad_enabled()  # as Python code left it
        self._decorated: dict[tuple[Stack, object], Stack] = {}

    def install(self, patches: Patches) -> None:
        patches.callback(paddle.set_grad_enabled, paddle.is_grad_enabled())
        patches.wrap(*internals.place_of(internals.SWITCH_AUTOGRAD), self._switch)

    @property
    def current(self) -> Boundary | None:
        """None while the ops that run can still get a gradient."""
        return None if paddle.is_grad_enabled() else self._switched

    @property
    def around_rule(self) -> Boundary | None:
        """What was current before Paddle switched autograd off for a PyLayer's `forward`."""
        return None if self._is_on else self._switched

    @contextmanager
    def inside(self, boundary: Boundary | None) -> Iterator[None]:
        outer, self._switched = (self._switched, self._is_on), boundary
        try:
            yield
        finally:
            self._switched, self._is_on = outer

    def here(self, op: str, stack: Stack, decorated: Any = None) -> Boundary:
        code = getattr(decorated, "__code__", None)
        if code is not None and is_user_file(code.co_filename):  # the decorator's own line
            if (stack, code) not in self._decorated:
                source = self._run.stacks.source_at(code.co_filename, code.co_firstlineno, code.co_name)
                self._decorated[stack, code] = Stack((*stack.frames, source))
            return Boundary(op, self._decorated[stack, code], self._log.scope)
        names = [frame._function for frame in stack.library_frames] + ([code.co_name] if code else [])
        return Boundary(op, stack, self._log.scope, next((n for n in reversed(names) if n not in _ONLY_SWITCHES), ""))

    def _switch(self, original: Any, is_on: bool) -> Any:
        if not is_on and paddle.is_grad_enabled():
            frames = _frames_above(sys._getframe(2))
            names = [frame.f_code.co_name for frame in frames]
            if "__exit__" not in names[:2]:  # which only goes back to the block around it
                op = "set_grad_enabled" if names[1] == "__init__" else "no_grad"
                wrappers = (f for f in frames if f.f_code.co_name in ("_decorate_function", "__impl__"))
                decorated = next((frame.f_locals.get("func") for frame in wrappers), None)
                self._switched = self.here(op, self._run.stacks.capture(), decorated)
        self._is_on = is_on
        return original(is_on)


def _frames_above(frame: FrameType | None) -> list[FrameType]:
    """Up to the code that asked for the switch."""
    frames: list[FrameType] = []
    while frame is not None and len(frames) < _FRAMES_TO_DECORATOR:
        frames.append(frame)
        if len(frames) > 1 and frame.f_code.co_name not in ("__enter__", "_set_grad_enabled"):
            break
        frame = frame.f_back
    return frames
