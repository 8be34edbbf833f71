"""Ending a training loop after a few updates, wherever it lives, without changing its code.

The backends tell of each backward pass and each update. Updates are counted by the place of their pass, which is the
whole call stack, so a `for`, a `map`, a `scan` and a trainer's own loop all look alike. Once a place has had enough,
the run ends at the first call or op that lies before that place again: the start of the next step.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from threading import get_ident
from types import CodeType, FrameType
from typing import NoReturn, Protocol

from gradviz.record.cpython.bytecode import calls_between, line_at, loops_around
from gradviz.record.cpython.calls import CallListener
from gradviz.record.cpython.halt import is_unwinding
from gradviz.record.rehearsal.objects.optimizers import Optimizers, has_optimizer
from gradviz.record.source.files import is_user_file
from gradviz.record.source.frames import Stacks
from gradviz.trace.source import short_place

# A loop that may be only a part of a step, such as a critic's, may update this many times `steps` in a row.
INNER_FACTOR = 5
# Of backward passes at one place with no update between them. Gradients are seldom accumulated over more than 256.
MOST_PASSES_WITHOUT_UPDATE = 512
RAISE_STEPS = (
    "and the code after it did not run. A fault that comes later needs more `steps`, "
    "or `--watch` (in Python, `gradviz.watch`), which trains on until a loss or a gradient is NaN or Inf."
)
_NO_WEIGHT = object()

Position = list[tuple[FrameType, int]]  # the live frames, outermost first, each with the offset that it has reached


class LoopNotes(Protocol):
    def note_pass(self) -> None: ...

    def note_update(self, parameters: Sequence[object] = (None,), optimizer: object = None) -> None: ...


@dataclass(slots=True, eq=False)
class _Place:
    """A call stack at which backward passes run."""

    passes: int = 0
    passes_without_update: int = 0
    updates: Counter[object] = field(default_factory=Counter)  # by optimizer; for those by hand, by first parameter
    visits: int = 0  # stretches of updates, between which another place updated
    in_a_row: int = 0  # the updates of the latest visit
    has_repeated: bool = False  # within one visit


class LoopLimit:
    def __init__(self, steps: int, stacks: Stacks, halt: Callable[[str], NoReturn]) -> None:
        self.has_idle_optimizer = False  # one was in reach when a pass came again before any update
        self._steps = steps
        self._stacks = stacks
        self._halt = halt
        self._thread = get_ident()
        self._optimizers = Optimizers()
        self._calls = CallListener(self.before_op)
        self._places: dict[frozenset[tuple[CodeType, int]], _Place] = {}
        self._open_pass: tuple[_Place, Position] | None = None  # the latest one, until an update follows it
        self._last_updated: _Place | None = None
        self._finished: tuple[_Place, Position] | None = None  # the place that has had enough, and its last pass

    def before_op(self) -> None:
        """End the run if this op, or call, begins a step too many."""
        if self._finished is not None and get_ident() == self._thread and not is_unwinding():
            place, last_pass = self._finished
            depth = _depth_of_repetition(last_pass, self._position())
            if depth is not None:
                self._stop(place, last_pass, depth)

    def note_pass(self) -> None:
        self.before_op()
        position = self._position()
        # Only each function's innermost frame counts, so that one that goes on by calling itself stays at one place.
        offsets = {frame.f_code: offset for frame, offset in position}
        place = self._places.setdefault(frozenset(offsets.items()), _Place())
        is_finished = self._finished is not None and self._finished[0] is place
        if is_finished or (place is not self._last_updated and place.visits >= self._most_visits(place)):
            self._stop(place, position, _depth_of_loop(position))
        if place.passes_without_update >= max(MOST_PASSES_WITHOUT_UPDATE, self._steps):
            self._halt(f"A loop was stopped after {place.passes_without_update:,} passes with no update, {RAISE_STEPS}")
        if place.passes == 1 and self._last_updated is None:
            self.has_idle_optimizer |= has_optimizer([frame for frame, _ in position])
        place.passes += 1
        place.passes_without_update += 1
        self._open_pass = place, position

    def note_optimizer(self, optimizer: object) -> None:
        """Note an optimizer at work that only computes the new weights, so that its update is seen as one by hand."""
        self._optimizers.note_step(optimizer)

    def note_update(self, parameters: Sequence[object] = (None,), optimizer: object = None) -> None:
        """Count an update.

        `parameters` is empty for one of something that is no weight, such as an attack on the input.
        """
        if optimizer is not None:
            self._optimizers.note_step(optimizer)
        if self._open_pass is None:
            return
        (place, position), self._open_pass = self._open_pass, None
        self._count(place, id(optimizer) if optimizer is not None else next(iter(parameters), _NO_WEIGHT))
        if self._has_had_enough(place, position, is_by_hand=optimizer is None):
            self._finished = place, position
            self._calls.listen_to(frame for frame, _ in position)
        elif self._finished is not None and self._finished[0].has_repeated:
            self._finished = None  # that loop has ended by itself, and the step goes on

    def close(self) -> None:
        """Let go of the frames."""
        self._calls.close()
        self._open_pass = self._finished = None
        self._optimizers = Optimizers()

    def _position(self) -> Position:
        return [(frame, frame.f_lasti) for frame in self._stacks.checked_frames()]

    def _count(self, place: _Place, updater: object) -> None:
        if place is self._last_updated:
            place.in_a_row, place.has_repeated = place.in_a_row + 1, True
        else:
            place.in_a_row, place.visits = 1, place.visits + 1
        if updater is not _NO_WEIGHT:
            place.updates[updater] += 1
        self._last_updated = place
        for each in self._places.values():
            each.passes_without_update = 0

    def _most_visits(self, place: _Place) -> int:
        """The limit for a step that consists of inner loops alone, or that trains new parameters each time."""
        return self._steps if self._has_trained(place) and place.has_repeated else INNER_FACTOR * self._steps

    def _has_trained(self, place: _Place) -> bool:
        """Say whether the place has updated each of its networks `steps` times, since a loop may take them by turns."""
        return min(place.updates.values(), default=0) >= self._steps

    def _has_had_enough(self, place: _Place, position: Position, is_by_hand: bool) -> bool:
        if place.in_a_row >= INNER_FACTOR * self._steps:
            return True
        if not self._has_trained(place):
            return False
        if place.visits > 1:
            return not place.has_repeated  # else it is a loop inside the step, and another place ends the run
        # Nothing else has updated since this place began to. Go on if the step may have a part after this loop.
        if self._optimizers.is_one_idle([frame for frame, _ in position]):
            return False
        return not (is_by_hand and _is_followed_in_an_outer_loop(position))

    def _stop(self, place: _Place, position: Position, depth: int) -> NoReturn:
        self._calls.close()
        if place.in_a_row >= INNER_FACTOR * self._steps:
            self._halt(f"An inner training loop was stopped after {place.in_a_row} updates, {RAISE_STEPS}")
        if entry := _library_entry(position[: depth + 1]):
            batches = f"{place.passes} batch{'es' * (place.passes != 1)}"
            self._halt(f"`{entry}` was stopped after {batches}, {RAISE_STEPS}")
        own = [each for each in position[: depth + 1] if is_user_file(each[0].f_code.co_filename)]
        frame, offset = (own or position)[-1]
        code = frame.f_code
        loops = loops_around(code, offset)
        line = line_at(code, loops[0].start if loops else offset) or frame.f_lineno
        where = short_place(self._stacks.source_at(code.co_filename, line, code.co_name))
        count = place.visits if place.visits > 1 else place.in_a_row
        self._halt(
            f"The training loop at {where} was stopped after {count} iteration{'s' * (count != 1)}, {RAISE_STEPS}"
        )


def _depth_of_repetition(before: Position, now: Position) -> int | None:
    """The depth of the frame that has gone back, or that calls the same function again from the same instruction."""
    for depth, ((old, old_offset), (new, new_offset)) in enumerate(zip(before, now, strict=False)):
        if old is not new:
            return depth - 1 if depth and old.f_code is new.f_code else None
        if old_offset != new_offset:
            return depth if new_offset < old_offset else None
    return None


def _depth_of_loop(position: Position) -> int:
    """The depth of the outermost frame that is in a loop, else that of the outermost frame."""
    return next((depth for depth, (frame, offset) in enumerate(position) if loops_around(frame.f_code, offset)), 0)


def _is_followed_in_an_outer_loop(position: Position) -> bool:
    """Whether the innermost loop is the user's, lies inside another loop, and has a call after it in that one."""
    is_inside, is_followed = True, False
    for frame, offset in reversed(position):
        code = frame.f_code
        for loop in loops_around(code, offset):
            if is_inside and not is_user_file(code.co_filename):
                return False
            if not is_inside and (is_followed or calls_between(code, offset, loop.end)):
                return True
            is_inside, offset = False, loop.end
        is_followed |= not is_inside and calls_between(code, offset, len(code.co_code))
    return False


def _library_entry(position: Position) -> str:
    """The name of the library's function that the user called, less its decorators. Empty if there is none."""
    name = ""
    for frame, _ in reversed(position):
        code = frame.f_code
        if is_user_file(code.co_filename):
            break
        if "<locals>" not in code.co_qualname:
            name = code.co_name
    return name
