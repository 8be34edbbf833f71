"""The steps of one watched run: each under the backends' guards, and what follows from their reading."""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from gradviz.backends.allocators import is_out_of_memory
from gradviz.errors import UsageError
from gradviz.record.backend import Guard, Team
from gradviz.record.cpython import interrupts
from gradviz.record.overseer import OVERSEER, unwatched
from gradviz.record.readings import Abort, Reading, StepCall, StepListener
from gradviz.record.rehearsal.state import HostRandomness
from gradviz.record.run import is_checking
from gradviz.render.history import history_svg
from gradviz.trace.model import Incident
from gradviz.trace.privacy import Redactor
from gradviz.watching.alerts import Alerts
from gradviz.watching.bad_step import BadStep
from gradviz.watching.early_nan import is_bad_loss, note_early_nan
from gradviz.watching.faults import Faults
from gradviz.watching.feeds import Feeds, Mark
from gradviz.watching.guards import Guards
from gradviz.watching.live import LivePlot, show_in_notebook
from gradviz.watching.replay import note_on_bad_weights, replay
from gradviz.watching.samples import Samples
from gradviz.watching.workers import anyone_is_bad, report_of_origin


class _Bad(NamedTuple):
    """What is known of a bad step before its replay."""

    step: int
    fault: str | None  # None if only another worker's step went bad
    reading: Reading
    team: Team | None


@dataclass(slots=True)
class _Running:
    """A step that has begun."""

    call: StepCall
    listener: StepListener | None
    is_other_code: bool
    randomness: HostRandomness = field(default_factory=HostRandomness)
    guarded: ExitStack = field(default_factory=ExitStack)
    readings: dict[Guard, Reading] = field(default_factory=dict)
    feeds: Mark = field(init=False)
    bad: _Bad | None = None

    @property
    def is_call(self) -> bool:
        """Whether a watcher or a trainer makes the step, so that no loop had to be found."""
        return self.listener is None

    def take_down_guards(self, error: BaseException | None = None) -> None:
        """Leave the guards' contexts. A pass that they note only now is in none of the code's loops."""
        for reading in self.readings.values():
            reading.listener = None
        self.guarded.__exit__(*((type(error), error, error.__traceback__) if error else (None, None, None)))


class Steps:
    """Judges each training step, keeps the history, and turns a bad step into a `BadStep`.

    A step is either a call that `run` makes, or whatever runs between `begin` and `end`.
    """

    def __init__(self, wrt: object = None, every: int = 50, path: Path | None = None) -> None:
        self.count = 0  # the number of the next step, which a trainer may set to its own
        self.total = 0  # of the steps that were judged, whatever their numbers
        self.samples = samples = Samples()
        self.plot = LivePlot(lambda: history_svg(samples.history()))  # it may outlive the guards, and their models
        self._wrt = wrt
        self._every = every
        self._path = path
        self._gradients_wait = False  # no update was seen since the last pass
        self._last_number = 0  # of the step before
        self._numbers_repeat = False  # a trainer gives one number to all calls that lead to an update
        self._running: _Running | None = None
        self._guards = Guards(wrt, self._names)
        self._feeds = Feeds()
        self._faults = Faults()
        self._alerts = Alerts(self.samples)

    def run(self, call: StepCall) -> Any:
        """Make the call as one step. If it goes bad, undo it, check it and raise `BadStep`."""
        if self._running is not None or is_checking():
            return call.function(*call.args, **call.kwargs)
        result: Any = None
        error: BaseException | None = None
        with interrupts.Careful(), unwatched(), ExitStack() as in_any_case:
            in_any_case.callback(self.let_go)
            self.begin(call)
            try:
                interrupts.raise_if_waiting()
                result = call.function(*call.args, **call.kwargs)
                call.has_bad_loss = partial(is_bad_loss, result)
            except Abort:
                error = Abort()  # without the traceback, whose frames hold the step's tensors during the replay
            except Exception as raised:
                error = raised
            try:
                self.end(error)
                if isinstance(error, Exception):
                    raise error
            finally:
                del error  # its traceback holds this frame
        return result

    def begin(self, call: StepCall, listener: StepListener | None = None, is_other_code: bool = False) -> None:
        """Put up the guards for a step that `call` could repeat.

        `is_other_code` says that it does not run the code of the steps before, and so may train in another framework.
        """
        self._running = running = _Running(call, listener, is_other_code)
        running.feeds = self._feeds.mark(call, running.guarded)
        running.guarded.callback(_excuse_lack_of_memory, running.readings)
        self.guard_new_frameworks()

    def guard_new_frameworks(self) -> None:
        """Give the running step the guard of each framework that it may train in, if it has none yet."""
        if (running := self._running) is None:
            return
        for guard in self._guards.for_step(running.is_other_code):
            if guard not in running.readings:
                reading = running.readings[guard] = Reading(self._is_sample_due(), running.listener, self.count)
                running.guarded.enter_context(guard.around(running.call, reading))

    def correct_count(self, number: int) -> None:
        """Give the next step this number, since it has turned out that more or fewer have run than were counted."""
        if overseer := OVERSEER.get():
            overseer.steps += number - self.count
        self.count = number

    @property
    def is_running(self) -> bool:
        return self._running is not None

    def end(self, error: BaseException | None = None) -> None:
        """Take down the guards, given what the step raised, if anything. Raise `BadStep` if it went bad."""
        if self.judge(error):
            raise self.explain()

    def judge(self, error: BaseException | None = None) -> bool:
        """Take down the guards, and say whether the step went bad. Then it is undone, and waits for `explain`."""
        if (running := self._running) is None:
            return False
        with ExitStack() as unless_bad:
            unless_bad.callback(self.let_go)
            running.take_down_guards(error)
            self._look_for_early_nan(running, error)
            is_other_error = isinstance(error, Exception) and not self._has_fault(running)
            if not is_other_error and not isinstance(error, UsageError):
                self._judge(running)
            if running.bad is None:
                running.call.let_go()
                return False
            unless_bad.pop_all()
            interrupts.uninterrupted(partial(self._undo, running))
        return True

    def explain(self) -> BadStep:
        """Check the step that `judge` has undone, and announce its exception."""
        running = self._running
        assert running is not None and running.bad is not None
        with ExitStack() as in_any_case:
            in_any_case.callback(self.let_go)
            running.call.go_back()  # once more, since a `finally` of the step may have run meanwhile
            running.randomness.restore()
            bad_step = self._replay(running, running.bad)
            bad_step.__cause__ = running.bad.reading.backward_error or running.bad.reading.nan_error
            if overseer := OVERSEER.get():
                overseer.first_bad_step = overseer.first_bad_step or bad_step
            self._announce(bad_step)
        return bad_step

    def take_back(self) -> None:
        """Undo the running step without judging it."""
        if (running := self._running) is not None:
            running.take_down_guards()
            interrupts.uninterrupted(partial(self._undo, running))
            self.let_go()

    def let_go(self) -> None:
        """Drop the running step, if there is one, and what was kept to undo it."""
        running, self._running = self._running, None
        if running is not None:
            running.take_down_guards()
            for guard in running.readings:
                guard.accept()

    def _is_sample_due(self) -> bool:
        """Say whether the count has reached a multiple of `every`. A trainer's count may leap over it."""
        return self.count % self._every == 0 or self.count // self._every != self._last_number // self._every

    def _has_fault(self, running: _Running) -> bool:
        """Say whether any guard's reading makes the step bad."""
        return any(map(self._faults.of, running.readings.values()))

    def _look_for_early_nan(self, running: _Running, error: BaseException | None) -> None:
        """Add to the reading a NaN that has ended the step where no guard could see it.

        Code outside the loops is left alone, unless it is the program before its first pass. So are the steps of
        several workers, since the others wait in their pass and cannot agree to stop.
        """
        guard = next(iter(self._guards.concerned(running.readings)), None)
        if guard is None or self._has_fault(running):
            return
        reading, has_pass = running.readings[guard], any(each.has_pass for each in running.readings.values())
        if running.is_other_code and (running.call.target is None or has_pass):
            return
        if (error is not None or not has_pass) and guard.team() is None:
            note_early_nan(reading, running.call, error, self._guards.has_seen_pass)

    def _judge(self, running: _Running) -> None:
        """Count the step and add it to the history. If it went bad, on this worker or another, set `running.bad`."""
        step, trained = self.count, self._trained_in(running)
        self._count(running, [running.readings[guard] for guard in trained])
        if not trained:
            if running.is_call:
                self._alerts.note_no_pass(has_seen_one=self._guards.has_seen_pass)
            return
        self._guards.note_use([guard for guard in trained if running.readings[guard].has_pass])
        reading, team = running.readings[trained[0]], trained[0].team()
        fault = self._faults.of(reading)
        self._faults.count(reading)
        if anyone_is_bad(team, fault is not None):
            if fault is not None or self._is_whole_sample(running, reading):
                self.samples.add(step, reading)
                self.plot.refresh()
            running.bad = _Bad(step, fault, reading, team)
        elif self._guards.is_wrt_due:
            self.let_go()
            self._guards.give_wrt()
        else:
            if self._is_whole_sample(running, reading):
                self.samples.add(step, reading)
                self.plot.note_sample()
            self._alerts.note(step, reading, running.call)

    def _trained_in(self, running: _Running) -> list[Guard]:
        """List the guards of the frameworks in which the step trained, the one with a fault first."""
        trained = [guard for guard, reading in running.readings.items() if self._has_trained(reading)]
        return sorted(trained, key=lambda guard: self._faults.of(running.readings[guard]) is None)

    def _has_trained(self, reading: Reading) -> bool:
        """Say whether the step took a pass, was kept from it by a NaN, or applied the gradients of earlier steps."""
        met_nan = reading.bad_loss or reading.nan_error is not None
        return reading.has_pass or met_nan or (reading.has_update and self._gradients_wait)

    def _count(self, running: _Running, trained: list[Reading]) -> None:
        """Count the step. Every call has a number; of a loop's iterations, only those that make an update."""
        self._numbers_repeat |= self.total > 0 and self.count == self._last_number
        self._last_number = self.count
        makes_update = any(not reading.only_accumulates for reading in trained)
        self.total += running.is_call or bool(trained)
        self.count += running.is_call or makes_update
        if trained:
            self._gradients_wait = any(reading.only_accumulates or not reading.has_update for reading in trained)
        if overseer := OVERSEER.get():
            overseer.steps += makes_update
            overseer.skipped += not trained and not running.is_other_code

    def _is_whole_sample(self, running: _Running, reading: Reading) -> bool:
        """Say whether the step was sampled, and has finite gradients that no later step of its number adds to."""
        is_whole = not reading.only_accumulates or (running.is_call and not self._numbers_repeat)
        return reading.is_sampled and reading.has_pass and is_whole and not reading.bad_gradient

    def _undo(self, running: _Running) -> None:
        for guard in self._guards.concerned(running.readings):
            guard.undo(running.call)
        running.call.go_back()
        running.randomness.restore()

    def _replay(self, running: _Running, bad: _Bad) -> BadStep:
        """Check the undone step and make its exception."""
        (step, fault, reading, team), call = bad, running.call
        reading.steps_back += max(step - reading.step, 0)  # if its loop was not followed for some iterations
        incident = Incident(step, fault or "", self.samples.history(), is_scaled=reading.loss_scale is not None)
        fed = replace(call, adapt=lambda target: running.feeds.fed(call.adapt(target)))
        report = replay(fed, self._wrt, incident, reading, is_alone=team is None)
        call.go_back()
        if team is not None:
            report = report_of_origin(team, report)
        lost = reading.lost or ("" if reading.steps_back else note_on_bad_weights(report))
        return BadStep._of(report, Redactor()(lost), reading.steps_back)

    def _names(self) -> dict[str, object]:
        return {} if self._running is None else self._running.call.names()

    def _announce(self, bad_step: BadStep) -> None:
        """Save the bad step's report if that was asked for, and show it in a notebook."""
        if self._path is not None:
            try:
                bad_step.report.save(self._path)
                bad_step.add_note(Redactor()(f"The report is saved in {self._path}."))
            except Exception as error:  # a full disk must not hide the step
                bad_step.add_note(Redactor()(f"The report could not be saved: {error}"))
        show_in_notebook(bad_step)


def _excuse_lack_of_memory(readings: dict[Guard, Reading]) -> None:
    """Leave a backward pass that ran out of memory to the code, which may catch that and try a smaller batch.

    Among several workers it stays a bad step, since they must all stop together.
    """
    for guard, reading in readings.items():
        if reading.backward_error is not None and is_out_of_memory(reading.backward_error) and guard.team() is None:
            reading.backward_error = None
