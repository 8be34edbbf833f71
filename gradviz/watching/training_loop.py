"""Which of the running loops is the training loop, as the backward passes and the updates show it.

It is the innermost one around a pass. A short one is only a part of the step if the loop around it has a pass of its
own, as beside a critic's loop, or makes the update, as after accumulation.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import FrameType
from typing import NamedTuple

from gradviz.paths import OWN_FOLDER, is_own_file
from gradviz.record.rehearsal.loops import MOST_PASSES_WITHOUT_UPDATE
from gradviz.record.rehearsal.objects.kinds import kind_of
from gradviz.record.source.files import is_user_file
from gradviz.record.source.running_loops import Loop, calls_of, loops_at

_MOST_UPDATES_IN_A_STEP = 32
_BACKENDS = os.path.join(OWN_FOLDER, "backends", "")


class Place(NamedTuple):
    """A loop in one call of its function."""

    frame: FrameType
    loop: Loop


@dataclass(slots=True)
class Tally:
    """What happened in one step, or in one run of a loop."""

    passes: int = 0
    updates: int = 0

    @property
    def is_more_than_a_step(self) -> bool:
        return self.updates > _MOST_UPDATES_IN_A_STEP or self.passes > MOST_PASSES_WITHOUT_UPDATE


@dataclass(frozen=True, slots=True)
class TrainingLoop:
    """A loop that has been seen to train, with the line of its first pass and the loops that it ran in."""

    loop: Loop
    pass_line: int
    around: frozenset[Loop]


@dataclass(slots=True)
class _Run:
    """A training loop, from its first iteration to its last."""

    of: TrainingLoop
    first_step: int
    tally: Tally = field(default_factory=Tally)


class KnownLoops:
    """What the passes and the updates so far have shown about the loops of some code."""

    def __init__(self) -> None:
        self._by_start: dict[tuple[int, int], TrainingLoop] = {}  # by the id of the code, and the offset
        self._too_wide: set[Loop] = set()  # each iteration of these holds many steps
        self._latest: _Run | None = None
        self._last_pass: list[FrameType] = []  # its frames, if they showed no loop

    def around_pass(self, frames: list[FrameType]) -> list[Place]:
        """List the running loops whose iteration may be a step, innermost first."""
        return [place for place in _places_in(frames) if place.loop not in self._too_wide]

    def repeated_call(self, frames: list[FrameType]) -> Place | None:
        """Find the user's function that was called again since the last pass, where no loop shows, as in `map`."""
        before, self._last_pass = self._last_pass, frames
        place = _first_called_again(before, frames)
        return None if place is None or place.loop in self._too_wide else place

    @property
    def awaits_update(self) -> bool:
        """Whether the latest loop only took passes. An update after it shows that the step is a loop further out."""
        return self._latest is not None and not self._latest.tally.updates

    def around_latest(self, frames: list[FrameType]) -> list[Place]:
        """List the running loops that the latest one ran in, innermost first."""
        around = self._latest.of.around if self._latest else ()
        return [place for place in self.around_pass(frames) if place.loop in around]

    def first_step_inside(self, loop: Loop) -> int | None:
        """Give the number at which the latest loop began, if it ran inside this one."""
        return self._latest.first_step if self._latest and loop in self._latest.of.around else None

    def learn(self, place: Place, around: list[Place]) -> TrainingLoop:
        """Take a running loop for a training loop, also when it is next entered."""
        frame, loop = place
        training = TrainingLoop(loop, frame.f_lineno, frozenset(each.loop for each in around))
        self._by_start[id(frame.f_code), loop.start] = training
        self._last_pass = []
        return training

    def starting_at(self, frame: FrameType) -> TrainingLoop | None:
        """Give the loop whose body the frame is about to begin, if that has trained before."""
        return self._by_start.get((id(frame.f_code), frame.f_lasti))

    def is_too_wide(self, training: TrainingLoop) -> bool:
        return training.loop in self._too_wide

    def note_run(self, training: TrainingLoop, first_step: int) -> None:
        """Make this the latest loop."""
        self._latest = _Run(training, first_step)

    def note_iteration(self, tally: Tally) -> None:
        """Count what an iteration of the latest loop did."""
        assert self._latest is not None
        self._latest.tally.passes += tally.passes
        self._latest.tally.updates += tally.updates

    def note_end(self, next_step: int) -> None:
        """Rule out the loops around the latest one, if that was too long to be part of a step."""
        assert self._latest is not None
        if Tally(self._latest.tally.passes, next_step - self._latest.first_step).is_more_than_a_step:
            self._too_wide |= self._latest.of.around

    def rule_out_latest(self) -> None:
        """Rule out the latest loop and those around it, since one iteration has held many steps."""
        assert self._latest is not None
        self._too_wide |= {self._latest.of.loop, *self._latest.of.around}

    def let_go(self) -> None:
        """Drop the frames that were kept, and with them the code's variables."""
        self._last_pass = []


def frames_between(frame: FrameType | None, base: FrameType | None) -> list[FrameType]:
    """List the watched code's frames, innermost first, without those that a derivative or an optimizer has called."""
    frames: list[FrameType] = []
    while frame is not None and frame is not base:
        filename = frame.f_code.co_filename
        if filename.startswith(_BACKENDS) or _is_in_optimizer(frame):
            frames.clear()
        elif not is_own_file(filename):
            frames.append(frame)
        frame = frame.f_back
    return frames


def _places_in(frames: list[FrameType]) -> Iterator[Place]:
    """Yield the running loops, innermost first. Where a library's loop calls the user's function, the calls count."""
    called = None
    for frame in frames:
        is_users = is_user_file(frame.f_code.co_filename)
        for loop in loops_at(frame):
            if is_users or called is None:
                yield Place(frame, loop)
            elif calls := calls_of(called.f_code):
                yield Place(called, calls)
        called = frame if is_users else called


def _first_called_again(before: list[FrameType], now: list[FrameType]) -> Place | None:
    """Find the outermost of the user's functions that is in both stacks, but in another call."""
    for old, new in zip(reversed(before), reversed(now), strict=False):
        if old.f_code is not new.f_code:
            break
        if old is not new and is_user_file(new.f_code.co_filename) and (calls := calls_of(new.f_code)):
            return Place(new, calls)
    return None


def _is_in_optimizer(frame: FrameType) -> bool:
    code = frame.f_code
    is_method = "self" in code.co_varnames and not is_user_file(code.co_filename)
    return is_method and kind_of(frame.f_locals.get("self")).is_optimizer
