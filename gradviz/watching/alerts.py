"""The warnings of a run that has not gone bad yet. Each is given once."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from gradviz.diagnose.advice.words import number
from gradviz.listing import first_few
from gradviz.record.readings import Reading, StepCall
from gradviz.record.source.names import without_partials
from gradviz.trace.stats import SINGULAR_ERROR, epsilon_of
from gradviz.watching.samples import Sample, Samples
from gradviz.watching.trends.idleness import IDLE_SAMPLES, Idle, Idleness
from gradviz.watching.trends.leaps import Leap, Leaps
from gradviz.watching.trends.restarts import Restarts
from gradviz.watching.trends.standstills import Standstills
from gradviz.watching.warning import warn

_STEPS_WITHOUT_PASS = 10  # a healthy run may begin with a few calls that only evaluate
_MOST_NAMES = 5
# A matrix is drifting if its condition number has grown by this factor, and its inverse now has this relative error.
# Both must hold, since a healthy matrix that starts as the identity grows too.
_DRIFT_GROWTH = 100
_DRIFT_ERROR = 1e-4


@dataclass(slots=True)
class _Loop:
    """What is followed for each training loop apart, since another one may have another loss and train other layers."""

    leaps: Leaps = field(default_factory=Leaps)
    standstills: Standstills = field(default_factory=Standstills)


class Alerts:
    """Shows each good step to the rules in `trends/`, and warns of what they find."""

    def __init__(self, samples: Samples) -> None:
        self._samples = samples
        self._last_step = -1
        self._last_sample: Sample | None = None
        self._steps_seen = 0
        self._loop_numbers: dict[object, int] = {}  # by the step's code
        self._loops: dict[int, _Loop] = defaultdict(_Loop)
        self._restarts: dict[int, Restarts] = defaultdict(Restarts)
        self._idleness = Idleness()
        self._best_conditions: dict[str, float] = {}
        self._warned: set[tuple[str, str]] = set()
        self._steps_without_pass = 0

    def note(self, step: int, reading: Reading, call: StepCall) -> None:
        """Take a good step, after its sample was kept. Of several batches with one number, the first loss counts."""
        if reading.untested and self._new("untested", [reading.untested]):
            warn(reading.untested)
        which = self._number_of_loop(call)
        if step < self._last_step or (reading.is_sampled and self._restarts[which].note(call.names())):
            self._begin_another_run()
        self._note_matrices(step, reading)
        if reading.bad_gradient or not reading.has_pass:  # a loss scaler skips it, or it only updates
            return
        is_new, self._last_step = step != self._last_step, step
        loop = self._loops[which]
        sample = self._samples.last_before(step + 1)
        if reading.norms and sample and sample.step == step and sample is not self._last_sample:
            self._last_sample = sample
            self._warn_of_idleness(step, self._idleness.note(step, reading, which))
            self._warn_of_standstill(step, loop.standstills.note(sample))
        if is_new and reading.loss is not None and (leap := loop.leaps.note(step, reading.loss)):
            if self._restarts[which].note(call.names()):  # since the last sample
                self._begin_another_run()
            else:
                self._warn_of_leap(step, leap)

    def note_no_pass(self, has_seen_one: bool) -> None:
        """Count a call that took no gradient, and warn if the first several all took none."""
        self._steps_without_pass += 1
        if self._steps_without_pass == _STEPS_WITHOUT_PASS and not has_seen_one:
            warn(
                f"The watched function has taken no gradient that gradviz can see in {_STEPS_WITHOUT_PASS} calls, so "
                "nothing is being watched: pass the function that computes the loss and differentiates it."
            )

    def _number_of_loop(self, call: StepCall) -> int:
        """Count a step, and tell its loop by its code. The first may be the whole program, and joins the second."""
        self._steps_seen += 1
        code = getattr(without_partials(call.function), "__code__", None)
        return self._loop_numbers.setdefault(code, len(self._loop_numbers) if self._steps_seen > 2 else 0)

    def _begin_another_run(self) -> None:
        """Forget the trends, since a trainer counts from 0 again or the loop has a new optimizer."""
        self._loops.clear()
        self._best_conditions.clear()
        self._idleness = Idleness()

    def _note_matrices(self, step: int, reading: Reading) -> None:
        """Warn of a matrix that is drifting toward singular."""
        for name, (condition, dtype) in reading.conditions.items():
            best = self._best_conditions[name] = min(condition, self._best_conditions.get(name, condition))
            error = condition * epsilon_of(dtype)
            drifts = error > SINGULAR_ERROR or (error > _DRIFT_ERROR and condition > _DRIFT_GROWTH * best)
            if drifts and self._new("matrix", [name]):
                before = f", up from {best:.3g}" if best < condition else ""
                warn(
                    f"At step {step}, the matrix {name} drifts toward singular: its condition number is "
                    f"{condition:.3g}{before}. Add jitter to its diagonal, or parameterise it as an orthogonal matrix "
                    "or by its LU factors."
                )

    def _warn_of_idleness(self, step: int, idle: Idle) -> None:
        """Warn of dead layers, and of other parameters that are idle."""
        if dead := self._new("dead", idle.dead_layers):
            warn(
                f"By step {min(idle.dead_layers[name] for name in dead)}, {self._layers(dead)} had died: the gradient "
                f"was zero, or next to it, in {IDLE_SAMPLES} samples in a row. gradviz.check on one step shows why."
            )
        for what, names in (("no gradient", idle.without_gradient), ("only zero gradients", idle.with_zeros)):
            if quoted := [f"`{name}`" for name in self._new("idle", names)]:
                warn(
                    f"Up to step {step}, {first_few(quoted, _MOST_NAMES)} had {what} in {IDLE_SAMPLES} samples "
                    "in a row: gradviz.check on one step shows why."
                )

    def _warn_of_standstill(self, step: int, stopped: dict[str, int]) -> None:
        """Warn of the first layers that stop. Under a fading rate the others follow one by one, for the same cause."""
        if stopped and self._new("standstill", [""]):
            warn(
                f"By step {min(stopped.values())}, the weights of {self._layers(stopped)} had stopped moving, and at "
                f"step {step} they still get a gradient. Look at the learning rate and its schedule, and at whether "
                "the optimizer still holds them."
            )

    def _warn_of_leap(self, step: int, leap: Leap) -> None:
        """Warn of the run's first leap."""
        if self._new("leap", [""]):
            warn(
                f"At step {leap.step}, the loss leapt from about {number(leap.before)}, and at step {step} it is still "
                f"about {number(leap.after)}. {self._most_changed(leap, step)}Look at the learning rate and the data "
                f"at step {leap.step}."
            )

    def _most_changed(self, leap: Leap, step: int) -> str:
        """Give a sentence on the layer whose gradient changed by the largest factor, if samples lie on both sides."""
        before, after = self._samples.last_before(leap.step), self._samples.last_before(step + 1)
        if before is None or after is None or after is before:
            return ""
        pairs = {name: (norm, after.norms[name]) for name, norm in before.norms.items() if norm and name in after.norms}
        factors = {name: max(pair) / min(pair) if min(pair) else math.inf for name, pair in pairs.items()}
        if not factors:
            return ""
        name = max(reversed(factors), key=factors.__getitem__)  # of several dead layers, the last starves the others
        old, new = map(number, pairs[name])
        return f"The gradient changed most in {self._layers([name])}, from {old} to {new}. "

    def _layers(self, names: Iterable[str]) -> str:
        """Write "`0` (Linear) and `3` (Conv2d)"."""
        types = self._samples.types
        return first_few([f"`{name}` ({types[name]})" if name in types else f"`{name}`" for name in names], _MOST_NAMES)

    def _new(self, topic: str, names: Iterable[str]) -> list[str]:
        """Give the names that have had no warning on this topic, and count them as warned of."""
        new = [name for name in names if (topic, name) not in self._warned]
        self._warned.update((topic, name) for name in new)
        return new
