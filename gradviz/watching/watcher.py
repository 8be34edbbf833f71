"""The watcher: each step under the backends' guards, and what follows from their reading."""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, Self

from gradviz.backends import imported_watching
from gradviz.backends.allocators import is_out_of_memory
from gradviz.errors import UsageError, WrongTypeError, WrongValueError
from gradviz.paths import as_path, check_writable
from gradviz.record.backend import Guard, Team
from gradviz.record.cpython import interrupts
from gradviz.record.readings import Abort, Reading, StepCall
from gradviz.record.rehearsal.state import HostRandomness
from gradviz.record.request import require_count
from gradviz.record.run import is_checking
from gradviz.record.source.names import listed, names_seen_by
from gradviz.render.export.saving import destination, write_atomically
from gradviz.render.history import history_svg
from gradviz.trace.model import Incident
from gradviz.trace.privacy import Redactor
from gradviz.watching.alerts import Alerts
from gradviz.watching.bad_step import BadStep
from gradviz.watching.faults import Faults
from gradviz.watching.fit import is_keras_model, watching_fit
from gradviz.watching.live import LivePlot, show_in_notebook
from gradviz.watching.replay import note_on_bad_weights, replay
from gradviz.watching.samples import Samples
from gradviz.watching.workers import anyone_is_bad, report_of_origin


def watch(
    target: object, /, *, wrt: object = None, every: int = 50, save: str | os.PathLike[str] | None = None
) -> Watcher:
    """Train at full speed, and stop with `BadStep` at the first step whose loss or gradients are not finite.

    Args:
        target: A function that runs one training step, to be called through the watcher; or a Keras model, whose
            `fit` is watched inside `with watcher:`.
        wrt: The parameters, as for `check`. By default, those that the step takes gradients for.
        every: Each layer's gradient norm is kept once in this many steps.
        save: A .json, .html, .svg or .dot file for the bad step's report.
    """
    require_count("every", every)
    # Absolute, because a long job may change the working folder.
    path = None if save is None else Path(os.path.abspath(destination(save)))
    wrt = listed(wrt)
    if not is_keras_model(target):
        for watching in imported_watching():
            watching.refuse(target, wrt)
        if not callable(target):
            raise WrongTypeError(
                f"A {type(target).__name__} cannot be watched: pass the function that runs one training step, "
                "or a Keras model."
            )
    return Watcher(target, wrt, int(every), path)


class Watcher:
    """Call it in place of the step, or use it in `with` around `fit`. It displays as a live plot."""

    def __init__(self, target: Any, wrt: object, every: int, path: Path | None) -> None:
        self._target = target
        self._is_model = is_keras_model(target)
        self._wrt = wrt
        self._every = every
        self._path = path
        self._steps = 0
        self._running: StepCall | None = None
        self._guards: dict[object, Guard] = {}
        self._knows_framework = False
        self._faults = Faults()
        self._samples = Samples()
        self._alerts = Alerts()
        self._plot = LivePlot(self._svg)
        self._blocks: list[ExitStack] = []

    @property
    def history(self) -> dict[str, tuple[list[int], list[float]]]:
        """Each layer's sampled steps, and its gradient norms at them. No gradient counts as 0."""
        return self._samples.by_layer()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the plot of the history as an .svg file."""
        file = as_path(path)
        if file.suffix.lower() != ".svg":
            raise WrongValueError(f"A watcher saves its plot as SVG: end the name {file} in .svg.")
        check_writable(file)
        write_atomically(file, self._svg())

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._is_model:
            raise WrongTypeError("A model's watcher cannot be called: write `with watcher:` around model.fit(...).")
        return self._step(self._target, *args, **kwargs)

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self._target)

    def __get__(self, instance: object, owner: type | None = None) -> Callable[..., Any]:
        """Bind to an instance as the watched method would, so that `watch` works as a decorator in a class."""
        if instance is None or self._is_model or not hasattr(self._target, "__get__"):
            return self
        return partial(self._step, self._target.__get__(instance, owner))

    def __enter__(self) -> Self:
        block = ExitStack()
        if self._is_model and not self._blocks:
            block.enter_context(watching_fit(self._target, self._wrt, self._step))
        self._blocks.append(block)
        return self

    def __exit__(self, *exception: object) -> None:
        self._blocks.pop().close()
        self._plot.refresh()

    def __repr__(self) -> str:
        return f"<gradviz watcher: {self._steps:,} steps>"

    def _ipython_display_(self, **_: Any) -> None:
        self._plot.show(repr(self))

    def _repr_html_(self) -> str:
        """Give the plot as it is now, for notebooks that do not run IPython, such as marimo."""
        return self._plot.html()

    def _svg(self) -> str:
        return history_svg(self._samples.history())

    def _step(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._running is not None or is_checking():
            return function(*args, **kwargs)
        with interrupts.Careful(), ExitStack() as end:
            end.callback(self._end_step)
            self._running = StepCall(function, args, kwargs)
            return self._run(self._running)

    def _end_step(self) -> None:
        self._running = None
        for guard in self._guards.values():
            guard.accept()

    def _run(self, call: StepCall) -> Any:
        """Run one training step under the guards. If it goes bad, undo it, check it and raise `BadStep`."""
        function = call.function
        randomness = HostRandomness()
        result = None
        readings = self._readings(partial(self._names, function))
        try:
            with ExitStack() as guarded:
                guarded.callback(_excuse_lack_of_memory, readings)
                for guard, reading in readings.items():
                    guarded.enter_context(guard.around(call, reading))
                interrupts.raise_if_waiting()
                result = call.function(*call.args, **call.kwargs)
        except Abort:
            pass  # the reading says why, or another worker's does
        except Exception as error:
            if isinstance(error, UsageError) or not any(map(self._faults.of, readings.values())):
                raise
        step = self._steps
        self._steps += 1
        in_charge = [guard for guard, reading in readings.items() if reading.has_pass]
        if not in_charge:
            self._alerts.note_no_pass(has_seen_one=self._knows_framework)
            return result
        guard = in_charge[0]
        reading = readings[guard]
        self._guards = {watching: each for watching, each in self._guards.items() if each is guard}
        self._knows_framework = True
        fault = self._faults.of(reading)
        team = guard.team()
        self._faults.count(reading)
        is_bad = anyone_is_bad(team, fault is not None)
        if fault is not None or (reading.is_sampled and not reading.bad_gradient):
            self._samples.add(step, reading.norms)
            self._plot.refresh(at_once=is_bad)
        if not is_bad:
            self._alerts.note(step, reading)
            return result
        call.function = function  # a guard may have put an instrumented copy there
        interrupts.uninterrupted(partial(guard.undo, call))
        randomness.restore()
        bad_step = self._replay(call, step, fault, reading, team)
        self._announce(bad_step)
        raise bad_step from reading.backward_error

    def _replay(self, call: StepCall, step: int, fault: str | None, reading: Reading, team: Team | None) -> BadStep:
        """Check the undone step and make its exception. `fault` is None if only another worker's step went bad."""
        incident = Incident(step, fault or "", self._samples.history(), is_scaled=reading.loss_scale is not None)
        report = replay(call, self._wrt, self._names(call.function), incident, reading, is_alone=team is None)
        if team is not None:
            report = report_of_origin(team, report)
        return BadStep._of(report, Redactor()(reading.lost or note_on_bad_weights(report)))

    def _readings(self, names: Callable[[], dict[str, object]]) -> dict[Guard, Reading]:
        """Give each guard an empty reading. Until a gradient is seen, every imported framework has a guard."""
        if not self._knows_framework:
            for watching in imported_watching():
                if watching not in self._guards:
                    self._guards[watching] = watching.make_guard(self._wrt, names)
        return {guard: Reading(self._steps % self._every == 0) for guard in self._guards.values()}

    def _names(self, function: Callable[..., Any]) -> dict[str, object]:
        if self._is_model:
            return {"model": self._target}
        return names_seen_by(function, self._running.args if self._running else ())

    def _announce(self, bad_step: BadStep) -> None:
        """Save the bad step's report if that was asked for, and show it in a notebook."""
        if self._path is not None:
            try:
                bad_step.report.save(self._path)
                bad_step.add_note(Redactor()(f"The report is saved in {self._path}."))
            except Exception as error:  # a full disk must not hide the step
                bad_step.add_note(Redactor()(f"The report could not be saved: {error}"))
        show_in_notebook(bad_step.report)


def _excuse_lack_of_memory(readings: dict[Guard, Reading]) -> None:
    """Leave a backward pass that ran out of memory to the code, which may catch that and try a smaller batch.

    Among several workers it stays a bad step, since they must all stop together.
    """
    for guard, reading in readings.items():
        if reading.backward_error is not None and is_out_of_memory(reading.backward_error) and guard.team() is None:
            reading.backward_error = None
