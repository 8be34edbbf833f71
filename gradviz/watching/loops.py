"""Watching code that knows nothing of gradviz: each iteration of its training loop becomes a step.

The first backward pass shows which loop that is. Until that iteration ends, the step is the whole code. From then on
the loop's frame is followed, and a bad step is replayed from the loop's source. The code between two runs of a loop is
guarded like a step, since it may hold another loop.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from threading import get_ident
from types import FrameType
from typing import Any

from gradviz.listing import first_few
from gradviz.record import FRAMEWORKS
from gradviz.record.cpython import interrupts
from gradviz.record.cpython.bytecode import is_entering_handler, is_repeating, is_returning
from gradviz.record.cpython.following import make_follower, running_frame
from gradviz.record.cpython.halt import LoopBreaker
from gradviz.record.cpython.imports import once_imported
from gradviz.record.readings import Abort, StepCall
from gradviz.record.run import is_checking
from gradviz.record.source.files import is_user_file
from gradviz.record.source.running_loops import Loop
from gradviz.watching.bad_step import BadStep
from gradviz.watching.iterations import Iterations, cannot_repeat
from gradviz.watching.steps import Steps
from gradviz.watching.training_loop import Place, Tally, frames_between, places_in, repeated_call

_IN_NO_LOOP = "It lies outside the training loop: put its lines under %%gradcheck, or in a function for gradviz.watch."
_FOUND_HALFWAY = "Its loop was found only halfway through this step, so the replay starts from the variables of then."
_MOST_NAMES = 6


@dataclass(frozen=True, slots=True)
class _Known:
    """A loop that has been seen to train."""

    loop: Loop
    pass_line: int
    around: frozenset[Loop]


@dataclass(slots=True)
class _Run:
    """A training loop, from its first iteration to its last."""

    known: _Known
    first_step: int
    tally: Tally = field(default_factory=Tally)


class LoopWatcher:
    """Runs some code, and tells the `Steps` where each of its training steps begins and ends."""

    def __init__(self, steps: Steps) -> None:
        self.total = 0  # of all steps, also those of other watchers in the code
        self.first_bad_step: BadStep | None = None  # likewise
        self._steps = steps
        self._thread = get_ident()
        self._follower = make_follower(self)
        self._breaker = LoopBreaker(self._abort_at_a_repetition)
        self._base: FrameType | None = None
        self._whole: StepCall | None = None
        self._names: Callable[[], dict[str, object]] = dict  # of the whole code
        self._is_paused = False
        # The loops
        self._known: dict[tuple[int, int], _Known] = {}  # by the id of the code, and the start
        self._too_wide: set[Loop] = set()  # each iteration of these holds many steps
        self._run: _Run | None = None  # the latest
        self._iterations: Iterations | None = None  # while that run lasts
        self._last_pass: list[FrameType] = []  # its frames, if they showed no loop
        # The running step
        self._call: StepCall | None = None
        self._repeater: Iterations | None = None  # that made the call
        self._first_number = 0  # as it was when the step began
        self._tally = Tally()
        self._is_in_body = False
        self._has_left_loop = False  # it began as an iteration, and outlasts that
        self._is_found_halfway = False
        self._handled: BaseException | None = None  # the exception that was being handled when it began
        # A bad step
        self._is_aborting = False
        self._is_undone = False
        self._bad_step: BadStep | None = None
        self._stopped_at: dict[FrameType, int] = {}

    def run(self, whole: StepCall) -> Any:
        """Make the call, and raise `BadStep` once it has been left at a bad step."""
        self._base, self._whole, self._names = sys._getframe(), whole, whole.names
        with interrupts.Careful(), ExitStack() as at_end:
            at_end.callback(self._close)
            self._begin(whole)
            for name in FRAMEWORKS:
                at_end.enter_context(once_imported(name, self._steps.guard_new_frameworks))
            try:
                interrupts.raise_if_waiting()
                result = whole.function(*whole.args, **whole.kwargs)
            except (Abort, Exception) as error:
                self._follower.close()
                self._end(error)
                if self._bad_step is None:
                    raise
            self._follower.close()
            self._end()
        if self._bad_step is not None:
            raise self._bad_step
        return result

    # What other watchers in the code tell

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Leave the steps inside the block to a trainer's own watcher."""
        if self._is_paused or self._base is None or get_ident() != self._thread or is_checking():
            yield
            return
        self._iterations = None
        self._end_or_abort()
        try:
            self._is_paused = True
            yield
        finally:
            self._is_paused = False
            self._begin_between_loops()

    def note_step(self) -> None:
        self.total += 1

    def note_bad_step(self, bad_step: BadStep) -> None:
        self.first_bad_step = self.first_bad_step or bad_step

    # What the guards tell

    def note_pass(self) -> None:
        if get_ident() != self._thread:
            return
        if self._bad_step is not None:  # the code has swallowed the Abort, and trains on
            self._is_undone = False
            raise Abort
        self._tally.passes += 1
        if not (self._follower.catch_up() and self._is_loop_running()) and self._is_in_body:  # its end was missed
            self._leave_loop()
        if self._is_in_body and self._run is not None and self._tally.is_more_than_a_step:
            self._too_wide |= {self._run.known.loop, *self._run.known.around}
            self._leave_loop()
            self._count_earlier(self._tally.updates or self._tally.passes - 1)
        if not self._is_in_body:
            if self._has_left_loop:
                self._count_earlier(min(self._tally.passes - 1, 1))
            self._find_loop()

    def note_update(self) -> None:
        """An update after a loop that made none shows that the step is a loop further out."""
        if get_ident() != self._thread or self._bad_step is not None:
            return
        self._tally.updates += 1
        if not self._is_in_body and self._run is not None and not self._run.tally.updates:
            places = self._places(self._frames())
            if wider := [place for place in places if place.loop in self._run.known.around]:
                self._adopt(wider[0], wider[1:])

    def note_abort(self) -> None:
        """Follow the frames that the Abort will leave, so that the step is undone before any handler in them runs."""
        if get_ident() == self._thread:
            self._is_aborting = True
            for frame in self._frames():
                if frame.f_code.co_exceptiontable and is_user_file(frame.f_code.co_filename):
                    self._follower.follow(frame, (), ())
            self._follower.stay_awake(is_unwinding=True)

    # What the follower tells

    def on_reach(self, frame: FrameType) -> None:
        if self._is_paused or is_checking():  # a replay runs the followed code
            return
        iterations, offset = self._iterations, frame.f_lasti
        if iterations is not None and iterations.frame is frame:
            loop = iterations.loop
            if offset == loop.start or offset in loop.in_header:
                self._go_round(iterations, begins=offset == loop.start)
                return
            if offset in loop.outside:
                self._on_loop_end(is_by_exception=is_entering_handler(frame) or sys.exception() is not self._handled)
        # A `with` in the step is left first, since the guards' contexts lie around it.
        if self._is_aborting and not self._is_undone and not is_entering_handler(frame):
            self._undo(Abort())
        elif (known := self._known.get((id(frame.f_code), offset))) and not self._is_loop_running():
            self._leave_loop()
            self._end_or_abort()
            if known.loop not in self._too_wide:
                self._run = _Run(known, self._steps.count)
                self._iterations = Iterations(frame, known.loop, known.pass_line)
                self._go_round(self._iterations, begins=True)
            else:
                self._begin_between_loops()

    def on_leave(self, frame: FrameType) -> None:
        if self._iterations is not None and self._iterations.frame is frame and not is_checking():
            has_returned = is_returning(frame)
            self._on_loop_end(is_by_exception=not has_returned)
            if has_returned and self._bad_step is not None:
                raise Abort

    # Finding the loop

    def _frames(self) -> list[FrameType]:
        return frames_between(sys._getframe(), self._base)

    def _is_loop_running(self) -> bool:
        return self._iterations is not None and running_frame(id(self._iterations.frame)) is not None

    def _places(self, frames: list[FrameType]) -> list[Place]:
        return [place for place in places_in(frames) if place.loop not in self._too_wide]

    def _find_loop(self) -> None:
        frames = self._frames()
        if places := self._places(frames):
            self._adopt(places[0], places[1:])
        elif (place := repeated_call(self._last_pass, frames)) and place.loop not in self._too_wide:
            self._count_earlier(min(self._tally.passes - 1, 1))
            self._adopt(place, [])
        else:
            self._last_pass = frames
            self._follower.stay_awake(is_unwinding=False)

    def _adopt(self, place: Place, around: list[Place]) -> None:
        """Take a loop for the training loop, in the middle of an iteration."""
        assert self._call is not None
        frame, loop = place
        if self._run is not None and loop in self._run.known.around:
            self._skip_to(self._run.first_step)
        known = _Known(loop, frame.f_lineno, frozenset(each.loop for each in around))
        self._known[id(frame.f_code), loop.start] = known
        self._run = _Run(known, self._steps.count)
        self._iterations = Iterations(frame, loop, known.pass_line)
        iteration = self._iterations.begin(self._names)
        if self._call is self._whole and self._steps.count == self._first_number:
            self._call.names = iteration.names
        else:
            self._call.become(iteration)
            self._repeater, self._is_found_halfway = self._iterations, True
        self._tally = Tally(min(self._tally.passes, 1), min(self._tally.updates, 1) if not self._tally.passes else 0)
        self._is_in_body, self._last_pass, self._handled = True, [], sys.exception()
        self._follower.follow(frame, frames_between(frame, self._base), loop.header_lines)

    def _skip_to(self, number: int) -> None:
        """Correct the count, once it is known what a step is."""
        self.total += number - self._steps.count
        self._steps.count = number

    def _count_earlier(self, steps: int) -> None:
        """Count the steps that have turned out to lie in the running one, before its present pass."""
        self._skip_to(self._steps.count + steps)
        self._tally, self._has_left_loop = Tally(passes=1), False

    def _leave_loop(self) -> None:
        self._has_left_loop |= self._is_in_body
        self._count_step()
        self._iterations = None

    def _count_step(self) -> None:
        if self._is_in_body and self._run is not None:
            self._run.tally.passes += self._tally.passes
            self._run.tally.updates += self._tally.updates
        self._is_in_body = False

    # Beginning and ending steps

    def _go_round(self, iterations: Iterations, begins: bool) -> None:
        """End the iteration if one is running, and begin the next if the header is done."""
        try:
            if self._is_in_body:
                self._end_or_abort()
            if begins:
                self._begin(iterations.begin(self._names))
                self._repeater, self._is_in_body = iterations, True
                interrupts.raise_if_waiting()
        except KeyboardInterrupt:  # which the code may catch
            self._leave_loop()
            if not self._steps.is_running:
                self._begin_between_loops()
            raise

    def _on_loop_end(self, is_by_exception: bool) -> None:
        """Nothing is raised here, since that would skip a `finally` or an `__exit__` that is about to run."""
        assert self._run is not None
        self._leave_loop()
        run = self._run
        if Tally(run.tally.passes, self._steps.count - run.first_step).is_more_than_a_step:
            self._too_wide |= run.known.around
        if is_by_exception and not self._is_aborting and self._steps.is_running:
            return  # the step goes on until it is known what becomes of the exception
        self._end(Abort() if self._is_aborting else None)
        if self._bad_step is None:
            self._begin_between_loops()

    def _begin_between_loops(self) -> None:
        self._begin(StepCall(partial(cannot_repeat, _IN_NO_LOOP), names=self._names))

    def _begin(self, call: StepCall) -> None:
        self._call, self._repeater, self._tally = call, None, Tally()
        self._has_left_loop = self._is_found_halfway = False
        self._handled, self._first_number = sys.exception(), self._steps.count
        self._steps.begin(call, self)

    def _undo(self, error: BaseException | None) -> None:
        self._is_undone = self._steps.judge(error)
        self._is_aborting &= self._is_undone

    def _end(self, error: BaseException | None = None) -> None:
        """End the running step, and keep its `BadStep` for when the code has been left."""
        self._count_step()
        if self._bad_step is not None:
            if not self._is_undone:
                self._steps.take_back()
            return
        if not self._is_undone:
            self._undo(error)
        if self._is_undone:
            self._follower.close()
            # A replay needs the hooks that a trace function is denied.
            self._stop_at(sys.call_tracing(self._steps.explain, ()))

    def _end_or_abort(self) -> None:
        self._end()
        if self._bad_step is not None:
            raise Abort

    def _stop_at(self, bad_step: BadStep) -> None:
        """Complete the exception, and see to it that code which swallows the Abort trains no further."""
        self._bad_step, self._iterations = bad_step, None
        if self._is_found_halfway:
            bad_step.add_note(_FOUND_HALFWAY)
        if self._repeater is not None and (variables := self._repeater.variables()):
            bad_step.variables = variables
            names = first_few([f"`{name}`" for name in variables], _MOST_NAMES)
            bad_step.add_note(f"The variables of the loop's function, {names}, are in `sys.last_value.variables`.")
        if frames := self._frames():
            self._stopped_at = {frame: frame.f_lasti for frame in frames}
            self._begin_between_loops()
            self._breaker.break_loops_in(frames)

    def _abort_at_a_repetition(self, frame: FrameType, event: str, argument: object) -> None:
        if event == "opcode" and is_repeating(frame, self._stopped_at[frame]):
            raise Abort

    def _close(self) -> None:
        self._breaker.close()
        self._follower.close()
        self._steps.let_go()
        self._base = self._whole = self._call = self._iterations = self._repeater = self._handled = None
        self._last_pass, self._stopped_at = [], {}
