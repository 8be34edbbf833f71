"""Running out of memory. Any op may be the one that meets it, so it must not pass for that op's fault."""

from __future__ import annotations

import os
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace

from gradviz.paths import OWN_FOLDER
from gradviz.record.allocator import Allocator, process_peak
from gradviz.record.cpython.garbage import collect_now
from gradviz.record.ending import causes_of
from gradviz.record.failures import describe
from gradviz.record.keeping.keeper import Keeper
from gradviz.record.source.frames import Stacks
from gradviz.trace.model import Failure, FailureKind, Shortage, Trace, Work
from gradviz.trace.source import NO_STACK, Stack

# gradviz's files that allocate for themselves while the code runs. Its other frames only pass the code's ops on.
_MEASURING = ("measure.py", "device_meter.py", "stats.py", "keeper.py", "recall.py")


class Shortages:
    """Notes the first time that memory runs out in a run, and writes that into the run's traces."""

    def __init__(self, allocators: Callable[[], Sequence[Allocator]], stacks: Stacks) -> None:
        self.first: Shortage | None = None
        self._allocators = allocators
        self._stacks = stacks
        self._held = 0
        self._has_run_out = False  # also if only a trace shows it

    def note_error_of_code(self, error: BaseException) -> None:
        """Take in the exception that ended the code. If memory ran out, free what its frames still hold."""
        if self._is_shortage(exception := describe(error)):
            work = Work.MEASURING if _is_from_measuring(error) else Work.CODE
            self._note(exception, work, self._stacks.of_traceback(error.__traceback__))
            _clear_frames(error)

    @contextmanager
    def surviving(self, work: Work) -> Iterator[None]:
        """Leave a block of gradviz's own work early if memory runs out in it, and note that."""
        try:
            yield
        except Exception as error:
            if not self._is_shortage(exception := describe(error)):
                raise
            self._note(exception, work)

    @contextmanager
    def making_room(self, keeper: Keeper) -> Iterator[None]:
        """Surround the building of a trace. If that fails or memory is short, make room to put the weights back."""
        self._held = keeper.held_bytes
        has_room = False
        try:
            yield
            has_room = not self._has_run_out
        finally:
            if not has_room:
                with suppress(Exception):  # letting a tensor go measures it, for which there may be no room
                    keeper.let_go_of_everything()
                for record in keeper.log.passes:
                    for raised in record.gradients.raised:
                        _clear_frames(raised.error)
                collect_now()

    def explain(self, trace: Trace) -> None:
        """Mark each failure that is for lack of memory, withdraw each such disagreement, and set `trace.shortage`."""
        found = [] if self.first is None else [self.first]

        def marked(failure: Failure) -> Failure:
            if not self._is_shortage(failure.exception):
                return failure
            found.append(self._shortage(failure.exception, Work.CODE, failure.stack))
            return Failure(FailureKind.OUT_OF_MEMORY, failure.exception, failure.node, failure.stack)

        for backward in trace.passes:
            backward.failures = list(map(marked, backward.failures))
        trace.failure = trace.failure and marked(trace.failure)
        for each in list(trace.disagreements):
            if exception := next(filter(self._is_shortage, [each.exception or "", each.op_by_op_exception or ""]), ""):
                trace.disagreements.remove(each)
                found.append(self._shortage(exception, Work.COMPARING, each.stack))
        if found and trace.shortage is None:
            trace.shortage = replace(found[0], held=self._held)

    def without_graph(self) -> Trace:
        """Give the trace of a run for whose own trace there was no room."""
        assert self.first is not None
        failure = Failure(FailureKind.OUT_OF_MEMORY, self.first.exception, stack=self.first.stack)
        unchecked = ["There was no memory to build the graph, so no gradient was checked."]
        return Trace("Python", failure=failure, unchecked=unchecked, shortage=replace(self.first, held=self._held))

    def _is_shortage(self, exception: str) -> bool:
        return bool(exception) and any(allocator.has_refused(exception) for allocator in self._allocators())

    def _note(self, exception: str, work: Work, stack: Stack = NO_STACK) -> None:
        self.first = self.first or self._shortage(exception, work, stack)

    def _shortage(self, exception: str, work: Work, stack: Stack) -> Shortage:
        self._has_run_out = True
        allocators, device_peak = self._allocators(), 0
        refusing = next(allocator for allocator in allocators if allocator.has_refused(exception))
        with suppress(Exception):  # a device that has run out may refuse every call
            device_peak = refusing.device_peak()
        return Shortage(exception, work, stack, refusing.requested(exception), device_peak, process_peak())


def _clear_frames(error: BaseException) -> None:
    for cause in causes_of(error):
        traceback.clear_frames(cause.__traceback__)
        for frame, _ in traceback.walk_tb(cause.__traceback__):
            frame.f_locals  # noqa: B018  Before Python 3.13 this is a copy, which only reading it brings up to date.


def _is_from_measuring(error: BaseException) -> bool:
    files = (frame.f_code.co_filename for frame, _ in traceback.walk_tb(error.__traceback__))
    return any(file.startswith(OWN_FOLDER) and os.path.basename(file) in _MEASURING for file in files)
