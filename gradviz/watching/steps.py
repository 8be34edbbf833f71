"""The steps of one watched run: each under the backends' guards, and what follows from their reading."""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from gradviz.backends import imported_watching
from gradviz.backends.allocators import is_out_of_memory
from gradviz.errors import UsageError
from gradviz.record.backend import Guard, Team, Watching
from gradviz.record.cpython import interrupts
from gradviz.record.overseer import OVERSEER, unwatched
from gradviz.record.readings import Abort, Reading, StepCall, StepListener
from gradviz.record.rehearsal.state import HostRandomness
from gradviz.record.request import Deferred, evaluated
from gradviz.record.run import is_checking
from gradviz.render.history import history_svg
from gradviz.trace.model import Incident
from gradviz.trace.privacy import Redactor
from gradviz.watching.alerts import Alerts
from gradviz.watching.bad_step import BadStep
from gradviz.watching.faults import Faults
from gradviz.watching.feeds import Feeds, Mark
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
    randomness: HostRandomness = field(default_factory=HostRandomness)
    guarded: ExitStack = field(default_factory=ExitStack)
    readings: dict[Guard, Reading] = field(default_factory=dict)
    feeds: Mark = field(init=False)
    bad: _Bad | None = None


class Steps:
    """Judges each training step, keeps the history, and turns a bad step into a `BadStep`.

    A step is either a call that `run` makes, or whatever runs between `begin` and `end`.
    """

    def __init__(self, wrt: object = None, every: int = 50, path: Path | None = None) -> None:
        self.count = 0  # the number of the next step, which a trainer may set to its own
        self.total = 0  # of the steps that were judged, whatever their numbers
        self.has_seen_pass = False
        self.samples = samples = Samples()
        self.plot = LivePlot(lambda: history_svg(samples.history()))  # it may outlive the guards, and their models
        self._wrt = wrt
        # The code may yet have to build what a deferred `wrt` names, so the guards get it after the first step.
        self._is_wrt_due = isinstance(wrt, Deferred)
        self._every = every
        self._path = path
        self._gradients_wait = False  # no update was seen since the last pass
        self._last_number = 0  # of the step before
        self._numbers_repeat = False  # a trainer gives one number to all calls that lead to an update
        self._running: _Running | None = None
        self._guards: dict[Watching, Guard] = {}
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

    def begin(self, call: StepCall, listener: StepListener | None = None) -> None:
        """Put up the guards for a step that `call` could repeat."""
        self._running = running = _Running(call, listener)
        running.feeds = self._feeds.mark(call, running.guarded)
        running.guarded.callback(_excuse_lack_of_memory, running.readings)
        self.guard_new_frameworks()

    def guard_new_frameworks(self) -> None:
        """Give the running step its guards. Until a gradient is seen, every imported framework has one."""
        if (running := self._running) is None:
            return
        if not self.has_seen_pass:
            for watching in imported_watching():
                if watching not in self._guards:
                    self._guards[watching] = watching.make_guard(None if self._is_wrt_due else self._wrt, self._names)
        for guard in self._guards.values():
            if guard not in running.readings:
                reading = running.readings[guard] = Reading(self._is_sample_due(), running.listener, self.count)
                running.guarded.enter_context(guard.around(running.call, reading))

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
            running.guarded.__exit__(*((type(error), error, error.__traceback__) if error else (None, None, None)))
            is_other_error = isinstance(error, Exception) and not any(map(self._faults.of, running.readings.values()))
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
            bad_step.__cause__ = running.bad.reading.backward_error
            if overseer := OVERSEER.get():
                overseer.note_bad_step(bad_step)
            self._announce(bad_step)
        return bad_step

    def take_back(self) -> None:
        """Undo the running step without judging it."""
        if (running := self._running) is not None:
            running.guarded.close()
            interrupts.uninterrupted(partial(self._undo, running))
            self.let_go()

    def let_go(self) -> None:
        """Drop the running step, if there is one, and what was kept to undo it."""
        running, self._running = self._running, None
        if running is not None:
            running.guarded.close()
            for guard in self._guards.values():
                guard.accept()

    def _is_sample_due(self) -> bool:
        """Say whether the count has reached a multiple of `every`. A trainer's count may leap over it."""
        return self.count % self._every == 0 or self.count // self._every != self._last_number // self._every

    def _is_late_update(self, reading: Reading) -> bool:
        """Say whether the step has applied the gradients of the steps before it."""
        return reading.has_update and self._gradients_wait

    def _judge(self, running: _Running) -> None:
        self._numbers_repeat |= self.total > 0 and self.count == self._last_number
        step = self._last_number = self.count
        is_call = running.listener is None  # every call has a number; of a loop's steps, those that make an update
        active = (each for each in running.readings.items() if each[1].has_pass or self._is_late_update(each[1]))
        guard, reading = next(active, (None, None))
        self.total += is_call or reading is not None
        self.count += is_call or (reading is not None and not reading.only_accumulates)
        if guard is None or reading is None:
            if is_call:
                self._alerts.note_no_pass(has_seen_one=self.has_seen_pass)
            return
        for other in self._guards.values():
            if other is not guard:
                other.accept()
        self._guards = {watching: each for watching, each in self._guards.items() if each is guard}
        self.has_seen_pass, self._gradients_wait = True, reading.only_accumulates or not reading.has_update
        fault = self._faults.of(reading)
        team = guard.team()
        self._faults.count(reading)
        is_bad = anyone_is_bad(team, fault is not None)
        overseer = OVERSEER.get()
        if overseer and not reading.only_accumulates:
            overseer.note_step()
        if self._is_wrt_due and not is_bad:
            self._give_wrt_to_guards()
            return
        is_whole = reading.has_pass and (not reading.only_accumulates or (is_call and not self._numbers_repeat))
        if fault is not None or (reading.is_sampled and is_whole and not reading.bad_gradient):
            self.samples.add(step, reading)
            if is_bad:
                self.plot.refresh()
            else:
                self.plot.note_sample()
        if not is_bad:
            self._alerts.note(step, reading, running.call)
            return
        running.bad = _Bad(step, fault, reading, team)

    def _give_wrt_to_guards(self) -> None:
        """Make the guards anew, now that `wrt` can be evaluated."""
        self.let_go()
        self._is_wrt_due = False
        wrt = evaluated(self._wrt)
        self._guards = {watching: watching.make_guard(wrt, self._names) for watching in self._guards}

    def _undo(self, running: _Running) -> None:
        for guard in self._guards.values():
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
