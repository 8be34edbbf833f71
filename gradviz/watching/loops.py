"""Watching code that knows nothing of gradviz: each iteration of its training loop becomes a step.

The first backward pass shows which loop that is: the innermost one around it. Until that iteration ends, the step is
the whole code. From then on the loop's frame is followed, and a bad step is replayed from the loop's source.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from threading import get_ident
from types import FrameType, FunctionType
from typing import Any

from gradviz.errors import WrongStateError
from gradviz.paths import is_own_file
from gradviz.record import FRAMEWORKS
from gradviz.record.cpython import interrupts
from gradviz.record.cpython.bytecode import global_names
from gradviz.record.cpython.following import make_follower
from gradviz.record.cpython.imports import once_imported
from gradviz.record.readings import Abort, StepCall
from gradviz.record.run import is_checking
from gradviz.record.source.loop_bodies import SourceLoop, loops_at
from gradviz.record.source.names import names_seen_by
from gradviz.watching.bad_step import BadStep
from gradviz.watching.steps import Steps

# A loop of more steps than this is the training loop, and no part of a step of the loop around it, as a critic's is.
_MOST_INNER_STEPS = 32


@dataclass(frozen=True, slots=True)
class _Place:
    """A loop in one call of its function."""

    frame: FrameType
    loop: SourceLoop


class LoopWatcher:
    """Runs some code, and tells the `Steps` where each of its training steps begins and ends."""

    def __init__(self, steps: Steps) -> None:
        self.total = 0  # of all steps, also those of other watchers in the code
        self.first_bad_step: BadStep | None = None  # likewise
        self._steps = steps
        self._is_paused = False
        self._follower = make_follower(self)
        self._thread = get_ident()
        self._base: FrameType | None = None
        self._whole: StepCall | None = None
        self._call: StepCall | None = None  # what would repeat the running step
        self._loops: list[SourceLoop] = []  # those that are known to train
        self._place: _Place | None = None  # the one that is running
        self._is_in_body = False
        self._around: list[_Place] = []  # the loops around the latest one, if they may yet turn out to be the step
        self._count_at_entry = 0  # of the steps, when the running loop began
        self._is_aborting = False
        self._bad_step: BadStep | None = None

    def run(self, whole: StepCall) -> Any:
        """Make the call, and raise `BadStep` once it has been left at a bad step."""
        self._base, self._whole = sys._getframe(), whole
        with interrupts.Careful(), ExitStack() as at_end:
            at_end.callback(self._close)
            self._begin(whole)
            for name in FRAMEWORKS:
                at_end.enter_context(once_imported(name, self._steps.guard_new_frameworks))
            try:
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

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Leave the steps inside the block to a trainer's own watcher."""
        if self._is_paused or get_ident() != self._thread:
            yield
            return
        self._place = None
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
        is_in_step = self._follower.catch_up() and self._is_in_body
        if not is_in_step and (places := self._places()):
            self._adopt(places[0], places[1:])

    def note_update(self) -> None:
        """An update outside the loop of the passes shows that the step is a loop further out."""
        if get_ident() != self._thread or self._is_in_body:
            return
        places = self._places()
        wider = [place for place in places if place in self._around] or ([] if self._loops else places)
        if wider:
            self._adopt(wider[0], places[places.index(wider[0]) + 1 :])

    def note_abort(self) -> None:
        self._is_aborting = True
        self._follower.catch_up(is_unwinding=True)

    # What the follower tells

    def on_reach(self, frame: FrameType) -> None:
        if is_checking():  # the replay runs the followed code
            return
        place, offset = self._place, frame.f_lasti
        if place is not None and place.frame is frame:
            if offset == place.loop.start or offset in place.loop.in_header:
                if self._is_in_body:
                    self._end_or_abort()
                if offset == place.loop.start:
                    self._begin_iteration(place)
                return
            if offset not in place.loop.in_body:
                self.on_leave(frame)
        if self._place is None and not self._is_paused:
            loop = next((each for each in self._loops if each.start == offset and each.code is frame.f_code), None)
            if loop is not None:
                self._end_or_abort()
                self._count_at_entry = self._steps.count
                self._begin_iteration(_Place(frame, loop))

    def on_leave(self, frame: FrameType) -> None:
        if self._place is None or self._place.frame is not frame:
            return
        self._place = None
        if self._is_aborting:  # to raise again here would skip the handler that is about to run
            self._end()
            return
        self._end_or_abort()
        if self._steps.count - self._count_at_entry > _MOST_INNER_STEPS:
            self._around = []
        self._begin_between_loops()

    # Beginning and ending steps

    def _adopt(self, place: _Place, around: list[_Place]) -> None:
        """Take a loop for the training loop, in the middle of an iteration."""
        assert self._call is not None
        is_wider = place in self._around
        if self._call is not self._whole:
            self._call.become(_iteration(place))
        if is_wider:
            self._steps.count = self._count_at_entry
        self._loops.append(place.loop)
        self._place, self._around, self._is_in_body = place, around, True
        self._count_at_entry = self._steps.count
        self._follower.follow(place.frame, self._frames(place.frame), place.loop.header_lines)

    def _begin_iteration(self, place: _Place) -> None:
        self._place, self._is_in_body = place, True
        self._begin(_iteration(place))

    def _begin_between_loops(self) -> None:
        """Guard the code outside the known loops, since it may hold another."""
        assert self._whole is not None
        self._begin(StepCall(_cannot_repeat, names=self._whole.names))

    def _begin(self, call: StepCall) -> None:
        if self._bad_step is None:
            self._call = call
            self._steps.begin(call, self)

    def _end(self, error: BaseException | None = None) -> None:
        """End the running step, and keep its `BadStep` for when the code has been left."""
        self._is_in_body = False
        try:
            sys.call_tracing(self._steps.end, (error,))  # a replay needs the hooks that a trace function is denied
        except BadStep as bad_step:
            self._bad_step = bad_step

    def _end_or_abort(self) -> None:
        self._end()
        if self._bad_step is not None:
            raise Abort

    def _close(self) -> None:
        self._follower.close()
        self._steps.let_go()
        self._base = self._place = self._call = None
        self._around = []

    def _places(self) -> list[_Place]:
        """List the loops that are running, innermost first."""
        return [_Place(frame, loop) for frame in self._frames(sys._getframe()) for loop in loops_at(frame)]

    def _frames(self, frame: FrameType | None) -> Iterator[FrameType]:
        while frame is not None and frame is not self._base:
            if not is_own_file(frame.f_code.co_filename):
                yield frame
            frame = frame.f_back


def _iteration(place: _Place) -> StepCall:
    """Make the call that repeats an iteration, with the variables that it begins with."""
    frame, body = place.frame, place.loop.body
    variables = frame.f_locals
    namespace = frame.f_globals if variables is frame.f_globals else {**frame.f_globals, **variables}
    uses = global_names(body)
    before = {name: namespace[name] for name in uses.assigned | uses.carried if name in namespace}
    function = FunctionType(body, namespace)
    return StepCall(function, names=partial(names_seen_by, function), go_back=partial(namespace.update, before))


def _cannot_repeat() -> None:
    raise WrongStateError("It lies in no loop: put %%gradcheck above it.")
