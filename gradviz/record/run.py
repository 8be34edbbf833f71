"""The state of one run of the checked code, which the hooks of all frameworks share."""

from __future__ import annotations

import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import FrameType
from typing import NoReturn

from gradviz.errors import UsageError, WrongStateError
from gradviz.record.cpython import interrupts
from gradviz.record.cpython.halt import Halt, LoopBreaker, is_unwinding
from gradviz.record.progress import Progress
from gradviz.record.rehearsal.loops import LoopLimit
from gradviz.record.rehearsal.state import Rehearsal
from gradviz.record.request import Options, Target
from gradviz.record.shortages import Shortages
from gradviz.record.source.files import top_level_of
from gradviz.record.source.frames import Stacks
from gradviz.trace.source import Stack
from gradviz.trace.storage.journal import Journal

_RUNNING = threading.Lock()
_NO_JOURNAL = nullcontext()  # made once, since every op asks
_checking_thread: int | None = None


@contextmanager
def exclusive() -> Iterator[None]:
    """Hold the right to patch the frameworks."""
    global _checking_thread
    if not _RUNNING.acquire(blocking=False):
        raise WrongStateError("A check is already running: remove the inner check, or wait for the other one to end.")
    try:
        _checking_thread = threading.get_ident()
        yield
    finally:
        _checking_thread = None
        _RUNNING.release()


def is_checking() -> bool:
    """Whether this thread is inside a check."""
    return _checking_thread == threading.get_ident()


class Run:
    """What all recorders share: the rehearsal, the stacks, the limits, the journal and what went unchecked."""

    rehearsal: Rehearsal  # set when the run begins

    def __init__(
        self, target: Target, options: Options, caller: FrameType | None = None, keeps_anchors: bool = False
    ) -> None:
        self.target = target
        self.options = options
        self.stacks = Stacks(caller or sys._getframe(1), target.revisions)
        self.asked_at = top_level_of(caller or sys._getframe(1))
        self.loops = LoopLimit(options.steps, self.stacks, self.halt)
        self.progress = Progress(options.progress)
        self.shortages = Shortages(options.allocators, self.stacks)
        self.journal: Journal | None = None
        self.unchecked: list[str] = []
        self.cut_off = False
        self.keeps_anchors = keeps_anchors  # all of them, since an earlier run of the code lacked some for its pass
        self.was_halted = False
        self._ops_left = options.max_ops
        self._loop_breaker = LoopBreaker()

    def note_unchecked(self, sentence: str) -> None:
        if sentence not in self.unchecked:
            self.unchecked.append(sentence)

    def journaled(self, framework: str, op: str, stack: Stack, backward: bool = False) -> AbstractContextManager[None]:
        """Give a context for native work, so that the journal names the op if the process dies inside."""
        return _NO_JOURNAL if self.journal is None else _noted(self.journal, framework, op, stack, backward)

    def halt(self, reason: str) -> NoReturn:
        """End the checked code. If this is not the first time, a bare `except:` has swallowed the Halt."""
        if not self.was_halted:
            self.note_unchecked(reason)
        elif self.stacks.base is not None and is_checking():
            self._loop_breaker.break_loops_in(self.stacks.checked_frames())
        self.was_halted = self.rehearsal.threads.is_ending = True
        raise Halt

    def count_op(self) -> None:
        """Count an op that is about to run, and end the run if it is one too many. Those of a `finally` may finish."""
        interrupts.raise_if_waiting()
        if self.stacks.base is not None and self.was_halted and not is_unwinding():
            self.halt("")
        self.loops.before_op()
        self.progress.count_op()
        self._ops_left -= 1
        if self._ops_left < 0:
            self.halt_at_max_ops()

    def note_pass(self) -> None:
        """Count a backward pass that is about to run, and end the run if it begins a step too many."""
        if self.stacks.base is not None and self.was_halted:
            self.halt("")
        self.rehearsal.files.note_training()
        self.loops.note_pass()
        self.progress.count_pass()

    def note_update(self, parameters: Sequence[object] = (None,), optimizer: object = None) -> None:
        """Count an update that has just run, with the optimizer that made it, if any."""
        self.loops.note_update(parameters, optimizer)
        self.progress.count_update()

    def halt_at_max_ops(self) -> NoReturn:
        self.cut_off |= not self.was_halted
        self.halt(f"The run was cut off at max_ops={self.options.max_ops:,}: what came later was not checked.")

    def call_target(self) -> tuple[object, BaseException | None]:
        """Run the checked code, and give its result or its exception. Both are None if it was halted."""
        threads = self.rehearsal.threads
        try:
            with self._running(sys._getframe()):
                interrupts.raise_if_waiting()
                return self.target.call(), None
        except Halt:
            return None, None
        except BaseException as error:
            threads.is_ending = True
            if isinstance(error, UsageError) or not isinstance(error, Exception):
                raise
            self.shortages.note_error_of_code(error)
            return None, error
        finally:
            self.rehearsal.wait_for_threads()
            self.progress.begin("Following the gradients")

    @contextmanager
    def _running(self, base: FrameType) -> Iterator[None]:
        self.stacks.base = base
        try:
            yield
        finally:
            interrupts.reclaim()
            self._loop_breaker.close()
            self.loops.close()
            self.stacks.base = None
            self._ops_left = sys.maxsize


@contextmanager
def _noted(journal: Journal, framework: str, op: str, stack: Stack, backward: bool) -> Iterator[None]:
    journal.about_to_run(framework, op, stack, backward)
    try:
        yield
    finally:
        journal.returned()
