"""Which of the running loops is the training loop, as the backward passes and the updates show it.

It is the innermost one around a pass. A short one is only a part of the step if the loop around it has a pass of its
own, as beside a critic's loop, or makes the update, as after accumulation.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import dataclass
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


def places_in(frames: list[FrameType]) -> Iterator[Place]:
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


def repeated_call(before: list[FrameType], now: list[FrameType]) -> Place | None:
    """Find the user's function that was called again between two passes, where no loop is to be seen, as in `map`."""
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
