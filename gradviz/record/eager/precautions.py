"""When a guard copies the weights, when it reads all that a step may have spoiled, and how far a bad step goes back.

A regular step takes all its passes before its one update. If it goes bad, it is stopped before that update, so a large
model's weights and optimizer state need no copy. They are copied during the first step, whose form is not yet known,
and during every step once one has been irregular. What that does not foresee, such as an update that itself makes a
NaN, goes back to the older copy that `Renewal` schedules.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from gradviz.record import renewal
from gradviz.record.backend import Team
from gradviz.record.eager.soundness import Flaws, Soundness
from gradviz.record.readings import Reading

_STEPS_TO_LEARN = 2  # the first may hold the set-up, whose writes by hand do not come again
_STILL_SPOILED = (
    "The trained weights are those from before step {}, but a weight that the code writes by hand is still NaN or Inf, "
    "since there is no copy of it."
)


class Precautions:
    """Decides what each training step of one guard needs. The guard makes the copies, and puts them back."""

    def __init__(self, flaws_of: Callable[[Sequence[Any]], Flaws]) -> None:
        self.renewal = renewal.Renewal()
        self.soundness = Soundness(flaws_of)
        self.is_small = True  # the model is copied before every step
        self.is_irregular = False  # some step has gone on after an update, or had one inside a pass
        self.copies_weights = True  # the running step saves the weights and the optimizers before they change
        self.is_thorough = True  # it looks at all that it may have spoiled, whatever that costs
        self.steps_back: int | None = None  # set once it goes back to the older copy
        self._steps = 0  # those that had a pass
        self._untrained: Sequence[Any] = ()

    @property
    def is_first(self) -> bool:
        return not self._steps

    @property
    def is_learning(self) -> bool:
        """Say whether it is not yet known what the steps write by hand."""
        return self._steps < _STEPS_TO_LEARN

    @property
    def has_older_copy(self) -> bool:
        return self.renewal.step is not None

    @property
    def is_routine(self) -> bool:
        """Say whether the step relies on the older copy, and may leave out whatever only makes its undoing exact."""
        return self.has_older_copy and not (self.is_thorough or self.copies_weights)

    def begin(
        self, reading: Reading, size: int, is_by_hand: bool, renew: Callable[[], object], team: Team | None
    ) -> None:
        """Plan a step of a model with `size` bytes of weights, and call `renew` if the older copy is due.

        With `is_by_hand`, the weights are written where no hook could save them first. Every worker must call it.
        """
        self.steps_back = None
        self.is_small = size <= renewal.SMALL_MODEL
        is_cheap = self.is_small or self.is_first
        if not is_cheap:
            if self.renewal.is_wanted or (self.is_learning and not self.has_older_copy):
                renew()
            self.renewal.plan(reading.step, team)
        self.copies_weights = is_cheap or self.is_irregular or is_by_hand
        self.is_thorough = is_cheap or self.is_learning or reading.is_sampled or self.renewal.is_wanted

    def end(self, has_pass: bool) -> None:
        self._steps += has_pass

    def note_irregular(self) -> None:
        self.is_irregular = self.copies_weights = True

    def note_newcomer(self) -> None:
        """Note a model or an optimizer that the older copy lacks. It is saved in this step, and joins the next copy."""
        self.copies_weights = self.is_thorough = True
        self.want_renewal()

    def want_renewal(self) -> None:
        self.renewal.is_wanted = True

    def note_untrained(self, weights: Sequence[Any]) -> None:
        """Take a first sight of the weights that no optimizer holds, such as a target network's or a moving average."""
        self._untrained = weights
        self.soundness.note(weights)

    def go_back(self, reading: Reading, is_unsaved: bool, restore: Callable[[], object], team: Team | None) -> None:
        """Choose the older copy if putting back the step's own copies was not enough. Every worker must call it.

        `restore` is called now only if the present state is spoiled. A sound one is nearer to what the step ran on, so
        it stays for the replay.
        """
        is_spoiled = self.soundness.is_still_spoiled()
        self.steps_back = self.renewal.steps_back(reading.step, is_unsaved or is_spoiled, team)
        reading.steps_back = self.steps_back or 0
        if self.steps_back is None:
            return
        if is_spoiled or not self.steps_back:
            restore()
        if is_spoiled and self.soundness.spoiled(self._untrained):
            reading.lost = _STILL_SPOILED.format(reading.step - self.steps_back)

    def start_afresh(self) -> None:
        """Forget what was known of the weights, since a bad step has been undone."""
        self.steps_back, self._untrained = None, ()
        self.soundness.forget()
        self.want_renewal()
