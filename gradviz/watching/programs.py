"""Watching a whole cell or script: its own loops, and each trainer that it runs."""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

from gradviz.diagnose.advice.words import plural
from gradviz.errors import UsageError, WrongStateError
from gradviz.record.overseer import OVERSEER, Overseer, unwatched
from gradviz.record.readings import StepCall
from gradviz.record.run import is_checking
from gradviz.watching.loops import LoopWatcher
from gradviz.watching.steps import Steps
from gradviz.watching.trainers.every import watching_every_trainer


@dataclass(frozen=True, slots=True)
class Watched:
    """What came of a program in which no step went bad."""

    value: object
    steps: int
    skipped: int

    @property
    def summary(self) -> str:
        """Say how many steps were watched, or that nothing was."""
        if not self.steps:
            return (
                "Nothing was watched, since the code took no gradient for weights in this thread: "
                "use --watch on the code that trains."
            )
        verdict = "The one step did not go bad." if self.steps == 1 else f"None of {self.steps:,} steps went bad."
        if not self.skipped:
            return verdict
        return f"{verdict} Not counted: {plural(self.skipped, 'iteration')} that took no gradient."


def watch_program(whole: StepCall, wrt: object = None) -> Watched:
    """Really run a program, and raise the `BadStep` of its first bad step, also if the program caught that."""
    if is_checking():
        raise WrongStateError("--watch really trains, so it cannot run inside a check: remove one of the two.")
    loops = LoopWatcher(Steps(wrt), whole)
    overseer = Overseer(loops.paused)
    try:
        with unwatched(), watching_every_trainer(partial(Steps, wrt), loops.paused), ExitStack() as at_end:
            at_end.callback(OVERSEER.reset, OVERSEER.set(overseer))
            value = loops.run()
    except Exception as error:
        if overseer.first_bad_step in (None, error) or isinstance(error, UsageError):
            raise
    if overseer.first_bad_step is not None:
        raise overseer.first_bad_step
    return Watched(value, overseer.steps, overseer.skipped)
