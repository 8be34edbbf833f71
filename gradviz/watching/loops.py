"""Watching code that knows nothing of gradviz: each iteration of its training loop becomes a step.

The first backward pass shows which loop that is. Until that iteration ends, the step is the whole code. From then on
the loop's frame is followed, and a bad step is replayed from the loop's source. The code between two runs of a loop is
guarded like a step, since it may hold another loop.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from threading import get_ident
from types import FrameType
from typing import Any

from gradviz.listing import first_few
from gradviz.record import FRAMEWORKS
from gradviz.record.cpython import interrupts
from gradviz.record.cpython.bytecode import is_entering_handler, is_returning
from gradviz.record.cpython.following import make_follower, running_frame
from gradviz.record.cpython.imports import once_imported
from gradviz.record.readings import Abort, StepCall
from gradviz.record.run import is_checking
from gradviz.record.source.files import is_user_file
from gradviz.watching.bad_step import BadStep
from gradviz.watching.iterations import Iterations, cannot_repeat
from gradviz.watching.steps import Steps
from gradviz.watching.stopping import Stop
from gradviz.watching.training_loop import KnownLoops, Place, Tally, TrainingLoop, frames_between

_IN_NO_LOOP = "It lies outside the training loop: put its lines under %%gradcheck, or in a function for gradviz.watch."
_FOUND_HALFWAY = "Its loop was found only halfway through this step, so the replay starts from the variables of then."
_WITH_SET_UP = "What the code did to them before its loop, such as loading a checkpoint, was undone too."
_MOST_NAMES = 6


@dataclass(slots=True)
class _Step:
    """The running step, as it relates to the code's loops."""

    call: StepCall
    first_number: int  # as it was when the step began
    handled: BaseException | None = field(default_factory=sys.exception)  # what was being handled then
    tally: Tally = field(default_factory=Tally)
    repeater: Iterations | None = None  # that made the call
    is_iteration: bool = False  # of the loop that is followed
    has_left_loop: bool = False  # it began as an iteration, and outlasts that
    is_found_halfway: bool = False
    holds_set_up: bool = False  # it began before the loop whose first iteration it has turned out to be


class LoopWatcher:
    """Runs some code once, and tells the `Steps` where each of its training steps begins and ends."""

    def __init__(self, steps: Steps, whole: StepCall) -> None:
        self._steps = steps
        self._whole = whole
        self._thread = get_ident()
        self._follower = make_follower(self)
        self._stop = Stop(steps, self._follower)
        self._loops = KnownLoops()
        self._step = _Step(whole, steps.count)
        self._iterations: Iterations | None = None  # of the loop that is followed
        self._base: FrameType | None = None  # that calls the code, while it runs
        self._is_paused = False

    def run(self) -> Any:
        """Run the code, and raise `BadStep` once it has been left at a bad step."""
        self._base, whole = sys._getframe(), self._whole
        with interrupts.Careful(), ExitStack() as at_end:
            at_end.callback(self._close)
            self._begin(whole)
            for name in FRAMEWORKS:
                at_end.enter_context(once_imported(name, self._steps.guard_new_frameworks))
            try:
                interrupts.raise_if_waiting()
                result = whole.function(*whole.args, **whole.kwargs)
            except (Abort, Exception, SystemExit) as error:
                self._follower.close()
                self._end(error)
                if self._stop.bad_step is None:
                    raise
            self._follower.close()
            self._end()
        if self._stop.bad_step is not None:
            raise self._stop.bad_step
        return result

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Leave the steps inside the block to a check, or to a trainer's own watcher."""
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

    # What the guards tell

    def note_pass(self) -> None:
        """Look for the training loop, unless the pass lies in an iteration of it."""
        if get_ident() != self._thread:
            return
        self._stop.refuse_pass()
        step = self._step
        step.tally.passes += 1
        if not (self._follower.catch_up() and self._is_loop_running()) and step.is_iteration:  # its end was missed
            self._leave_loop()
        if step.is_iteration and step.tally.is_more_than_a_step:
            self._loops.rule_out_latest()
            self._leave_loop()
            self._count_earlier(step.tally.updates or step.tally.passes - 1)
        if not step.is_iteration:
            if step.has_left_loop:
                self._count_earlier(min(step.tally.passes - 1, 1))
            self._find_loop()

    def note_update(self) -> None:
        """Go over to a loop further out, if the latest one has only accumulated for this update."""
        if get_ident() != self._thread or self._stop.bad_step is not None:
            return
        self._step.tally.updates += 1
        is_after_loop = not self._step.is_iteration and self._loops.awaits_update
        if is_after_loop and (wider := self._loops.around_latest(self._frames())):
            self._adopt(wider[0], wider[1:])

    def note_abort(self) -> None:
        if get_ident() == self._thread:
            self._stop.note_abort(self._frames(), self._iterations.frame if self._iterations else self._base)

    # What the follower tells

    def on_reach(self, frame: FrameType) -> None:
        if self._is_paused or is_checking():  # a replay runs the followed code
            return
        try:
            self._on_reach(frame)
        except KeyboardInterrupt:  # which the code may catch, and train on
            self._leave_loop()
            if not self._steps.is_running and self._stop.bad_step is None:
                self._stop.forget_abort()
                self._begin_between_loops()
            raise

    def _on_reach(self, frame: FrameType) -> None:
        """Act on where the frame stands: in the followed loop's header, behind that loop, or at the start of one."""
        iterations, offset = self._iterations, frame.f_lasti
        if iterations is not None and iterations.frame is frame:
            loop = iterations.loop
            if offset == loop.start or offset in loop.in_header:
                self._go_round(iterations, begins=offset == loop.start)
                return
            if offset in loop.outside:
                has_raised = is_entering_handler(frame) or sys.exception() is not self._step.handled
                self._on_loop_end(is_by_exception=has_raised)
        if self._stop.is_undo_due(frame):
            self._stop.undo_if_bad(Abort())
        elif (training := self._loops.starting_at(frame)) and not self._is_loop_running():
            self._leave_loop()
            self._end_or_abort()
            if self._loops.is_too_wide(training):
                self._begin_between_loops()
            else:
                self._go_round(self._enter_loop(frame, training), begins=True)

    def on_leave(self, frame: FrameType) -> None:
        if self._iterations is not None and self._iterations.frame is frame and not is_checking():
            has_returned = is_returning(frame)
            self._on_loop_end(is_by_exception=not has_returned)
            if has_returned and self._stop.bad_step is not None:
                raise Abort

    # Entering and leaving a loop

    def _frames(self) -> list[FrameType]:
        return frames_between(sys._getframe(), self._base)

    def _is_loop_running(self) -> bool:
        return self._iterations is not None and running_frame(id(self._iterations.frame)) is not None

    def _find_loop(self) -> None:
        frames = self._frames()
        if places := self._loops.around_pass(frames):
            self._adopt(places[0], places[1:])
        elif place := self._loops.repeated_call(frames):
            self._count_earlier(min(self._step.tally.passes - 1, 1))
            self._adopt(place, [])
        else:
            self._follower.stay_awake(is_unwinding=False)

    def _adopt(self, place: Place, around: list[Place]) -> None:
        """Take a loop for the training loop, and the running step for the iteration that it is in the middle of."""
        step = self._step
        if (number := self._loops.first_step_inside(place.loop)) is not None:
            self._steps.correct_count(number)
        iterations = self._enter_loop(place.frame, self._loops.learn(place, around))
        iteration = iterations.begin(self._whole.names)
        if step.call is self._whole and self._steps.count == step.first_number:
            step.call.names = iteration.names
        else:
            step.call.become(iteration)
            step.repeater, step.is_found_halfway = iterations, True
        step.tally = Tally(passes=1) if step.tally.passes else Tally(updates=min(step.tally.updates, 1))
        step.holds_set_up = is_user_file(place.frame.f_code.co_filename)
        step.is_iteration, step.handled = True, sys.exception()
        self._follower.follow(place.frame, frames_between(place.frame, self._base), place.loop.header_lines)

    def _enter_loop(self, frame: FrameType, training: TrainingLoop) -> Iterations:
        self._loops.note_run(training, self._steps.count)
        self._iterations = Iterations(frame, training.loop, training.pass_line)
        return self._iterations

    def _leave_loop(self) -> None:
        self._step.has_left_loop |= self._step.is_iteration
        self._end_iteration()
        self._iterations = None

    def _on_loop_end(self, is_by_exception: bool) -> None:
        """End the last iteration. Nothing is raised, since that would skip a `finally` or an `__exit__` that is due."""
        self._leave_loop()
        self._loops.note_end(self._steps.count)
        if is_by_exception and not self._stop.is_aborting and self._steps.is_running:
            return  # the step goes on until it is known what becomes of the exception
        self._end(Abort() if self._stop.is_aborting else None)
        if self._stop.bad_step is None:
            self._begin_between_loops()

    def _count_earlier(self, steps: int) -> None:
        """Count the steps that have turned out to lie in the running one, before its present pass."""
        self._steps.correct_count(self._steps.count + steps)
        self._step.tally, self._step.has_left_loop = Tally(passes=1), False

    # Beginning and ending steps

    def _go_round(self, iterations: Iterations, begins: bool) -> None:
        """End the iteration if one is running, and begin the next if the header is done."""
        if self._step.is_iteration:
            self._end_or_abort()
        if begins:
            self._begin(iterations.begin(self._whole.names), iterations)
            interrupts.raise_if_waiting()

    def _begin_between_loops(self) -> None:
        self._begin(StepCall(partial(cannot_repeat, _IN_NO_LOOP), names=self._whole.names))

    def _begin(self, call: StepCall, repeater: Iterations | None = None) -> None:
        self._step = _Step(call, self._steps.count, repeater=repeater, is_iteration=repeater is not None)
        interrupts.uninterrupted(partial(self._steps.begin, call, self, is_other_code=repeater is None))

    def _end_iteration(self) -> None:
        if self._step.is_iteration:
            self._loops.note_iteration(self._step.tally)
        self._step.is_iteration = False

    def _end(self, error: BaseException | None = None) -> None:
        """End the running step. If it went bad, see to it that code which swallows the Abort trains no further."""
        self._end_iteration()
        if (bad_step := self._stop.end_step(error)) is None:
            return
        self._iterations = None
        _add_notes(bad_step, self._step)
        if frames := self._frames():
            self._begin_between_loops()
            self._stop.break_loops_in(frames)

    def _end_or_abort(self) -> None:
        self._end()
        if self._stop.bad_step is not None:
            raise Abort

    def _close(self) -> None:
        self._stop.close()
        self._follower.close()
        self._steps.let_go()
        self._loops.let_go()
        self._base = self._iterations = None
        self._step = _Step(self._whole, self._steps.count, handled=None)  # the last one holds the code's frames


def _add_notes(bad_step: BadStep, step: _Step) -> None:
    """Add what only the loop knows to the exception of its step."""
    if step.holds_set_up:
        bad_step.add_note(_WITH_SET_UP)
    if step.is_found_halfway:
        bad_step.add_note(_FOUND_HALFWAY)
    if step.repeater is not None and (variables := step.repeater.variables()):
        bad_step.variables = variables
        names = first_few([f"`{name}`" for name in variables], _MOST_NAMES)
        bad_step.add_note(f"The variables of the loop's function, {names}, are in `sys.last_value.variables`.")
