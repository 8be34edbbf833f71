"""Getting out of unchanged code at a bad step.

A guard raises `Abort` inside the step. The step is undone before any handler of the user's runs, and it is replayed
once its loop has been left. Code that swallows the `Abort` gets another wherever it would train on.
"""

from __future__ import annotations

import sys
from contextlib import suppress
from itertools import takewhile
from traceback import walk_stack
from types import FrameType

from gradviz.record.cpython.bytecode import is_entering_handler, is_repeating
from gradviz.record.cpython.following import Follower
from gradviz.record.cpython.halt import LoopBreaker
from gradviz.record.readings import Abort
from gradviz.record.source.files import is_user_file
from gradviz.watching.bad_step import BadStep
from gradviz.watching.steps import Steps


class Stop:
    """Ends each step of some code, and keeps track of how far the code has been left after a bad one."""

    def __init__(self, steps: Steps, follower: Follower) -> None:
        self.bad_step: BadStep | None = None  # raised once the code has been left
        self.is_aborting = False
        self._steps = steps
        self._follower = follower
        self._is_undone = False
        self._aborted: list[FrameType] = []  # the calls inside the loop that the Abort has ended
        self._stopped_at: dict[FrameType, int] = {}
        self._breaker = LoopBreaker(self._abort_at_a_repetition)

    def note_abort(self, frames: list[FrameType], loop_frame: FrameType | None) -> None:
        """Follow the frames that the Abort will leave, so that the step is undone before any handler in them runs."""
        self.is_aborting = True
        stack = (frame for frame, _ in walk_stack(sys._getframe()))
        self._aborted = list(takewhile(lambda frame: frame is not loop_frame, stack))
        for frame in frames:
            if frame.f_code.co_exceptiontable and is_user_file(frame.f_code.co_filename):
                self._follower.follow(frame, (), ())
        self._follower.stay_awake(is_unwinding=True)

    def forget_abort(self) -> None:
        """Let the code train on, since an interrupt has come between the Abort and its `BadStep`."""
        self.is_aborting = self._is_undone = False

    def is_undo_due(self, frame: FrameType) -> bool:
        """Say whether the Abort has reached the user's code. A `with` is left first: the guards lie around it."""
        return self.is_aborting and not self._is_undone and not is_entering_handler(frame)

    def undo_if_bad(self, error: BaseException | None) -> None:
        """Judge the running step, given what it raised."""
        self._is_undone = self._steps.judge(error)
        self.is_aborting &= self._is_undone

    def end_step(self, error: BaseException | None) -> BadStep | None:
        """End the running step, and give its exception if it is the first to go bad. Any after that is taken back."""
        if self.bad_step is not None:
            if not self._is_undone:
                self._steps.take_back()
            return None
        if not self._is_undone:
            self.undo_if_bad(error)
        if self._is_undone:
            self._follower.close()
            for frame in self._aborted:  # the traceback holds them, and they hold the step's tensors
                with suppress(RuntimeError):  # it is still running
                    frame.clear()
            # A replay needs the hooks that a trace function is denied.
            self.bad_step = sys.call_tracing(self._steps.explain, ())
        return self.bad_step

    def break_loops_in(self, frames: list[FrameType]) -> None:
        """Raise `Abort` wherever one of these frames would go round again."""
        self._stopped_at = {frame: frame.f_lasti for frame in frames}
        self._breaker.break_loops_in(frames)

    def refuse_pass(self) -> None:
        """Raise `Abort` if a step has gone bad, since the code that takes a pass now has swallowed the first."""
        if self.bad_step is not None:
            self._is_undone = False
            raise Abort

    def close(self) -> None:
        self._breaker.close()
        self._aborted, self._stopped_at = [], {}

    def _abort_at_a_repetition(self, frame: FrameType, event: str, argument: object) -> None:
        if event == "opcode" and is_repeating(frame, self._stopped_at[frame]):
            raise Abort
