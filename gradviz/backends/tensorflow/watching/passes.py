"""What a step's passes have measured, and the part of its reading that follows from that."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from gradviz.backends.tensorflow import internals
from gradviz.backends.tensorflow.log_types import TfTensor, TfVariable
from gradviz.backends.tensorflow.watching.calls import GraphCall
from gradviz.backends.tensorflow.watching.naming import VariableNames
from gradviz.backends.tensorflow.watching.outlets import read_outlet, write_outlet
from gradviz.backends.tensorflow.watching.tallies import Tally, empty_vector, tally_now, tally_of_vector
from gradviz.record.readings import Reading

_SMALL_NORM = 200  # its square fits half precision


@dataclass(frozen=True, slots=True)
class GradientTap:
    """One place where gradients are taken or applied."""

    strategy: Any
    flowing: Sequence[TfVariable] = ()  # the variables that have a gradient there
    without_gradient: Sequence[TfVariable] = ()
    replica: int | None = None
    is_pass: bool = True  # else the gradients are about to be applied
    has_loss: bool = False


class Passes:
    """Collects the tallies of one step, from eager code, from a graph's outlets, and from graphs that have no taps."""

    def __init__(self) -> None:
        self._reading = Reading(False)
        self._tallies: list[tuple[GradientTap, Tally]] = []
        self._trained: dict[int, TfVariable] = {}
        self._has_new_pass = False
        self.strategy: Any = None  # of the last pass

    @property
    def trained(self) -> list[TfVariable]:
        """The variables that have had a gradient in this step."""
        return list(self._trained.values())

    def begin_step(self, reading: Reading) -> None:
        self._reading = reading

    def clear(self) -> None:
        self._tallies, self._trained, self._has_new_pass = [], {}, False

    def are_small(self) -> bool:
        """Say whether the step's gradients are known to be so small that their squares cannot overflow."""
        norms = [norm for tap, tally in self._tallies if tap.flowing for norm in tally.norms]
        return bool(norms) and all(norm < _SMALL_NORM for norm in norms)

    def take_new_pass(self) -> bool:
        """Say whether a pass has been taken since the last time that this was asked."""
        has_new_pass, self._has_new_pass = self._has_new_pass, False
        return has_new_pass

    def reset_outlets(self, call: GraphCall) -> None:
        """Clear the sums that a graph is about to add to. Unwatched calls have added to them too."""
        for tap, outlet in call.outlets(GradientTap):
            write_outlet(outlet, empty_vector(len(tap.flowing)))

    def read_outlets(self, call: GraphCall) -> None:
        """Note what the taps of a graph have just measured."""
        for tap, outlet in call.outlets(GradientTap):
            if tally := tally_of_vector(internals.view_of(read_outlet(outlet, tf.float32)), tap.has_loss):
                self.note(tap, tally)

    def note(self, tap: GradientTap, tally: Tally) -> None:
        """Add a tally to the reading."""
        reading = self._reading
        reading.has_pass, self.strategy = True, tap.strategy
        self._has_new_pass |= tap.is_pass
        self._tallies.append((tap, tally))
        self._note_trained(tap.flowing)
        if not tally.is_bad:
            return
        reading.bad_loss |= tally.bad_loss
        reading.bad_gradient |= tally.bad_gradient
        bad = [(tap, each) for tap, each in self._tallies if each.is_bad]
        reading.loss_scale = min(each.scale or 0.0 for _, each in bad) or None
        # Gradients that are about to be applied may have been summed over the replicas already.
        first = [tap for tap, _ in bad if tap.is_pass] or [tap for tap, _ in bad]
        reading.bad_replicas = tuple(sorted({tap.replica for tap in first if tap.replica is not None}))

    def note_untapped(self, tally: Tally, weights: Sequence[TfVariable]) -> None:
        """Note a pass that was seen only from outside its graph, and the weights that it trained."""
        self.note(GradientTap(internals.strategy_of(weights[0]) if weights else self.strategy), tally)
        self._note_trained(weights)

    def note_aside(self, pairs: Sequence[tuple[TfVariable, TfTensor]], is_bad_step: bool) -> None:
        """Keep the norms of gradients that were computed aside. Their draws may differ, so they stop no good step."""
        tap = GradientTap(self.strategy, [variable for variable, _ in pairs])
        tally = tally_now([], None, [gradient for _, gradient in pairs])
        if is_bad_step:
            self.note(tap, tally)
        elif not tally.bad_gradient:
            self._tallies.append((tap, tally))

    def fill_in(self, names: VariableNames) -> None:
        """Finish the reading of a step with a pass."""
        reading = self._reading
        names.note_asked(self._trained.values())
        passes = [(tap, tally) for tap, tally in self._tallies if tap.is_pass]
        reading.compiled_updates = sum(tally.runs for _, tally in passes if tally.runs > 1) or 1
        if last_losses := {tap.replica: tally.loss for tap, tally in passes if tally.loss is not None}:
            reading.loss = sum(last_losses.values())
        if reading.is_sampled or reading.bad_loss or reading.bad_gradient or reading.bad_weight or reading.bad_state:
            reading.norms = _norms(passes, names)

    def _note_trained(self, variables: Sequence[TfVariable]) -> None:
        self._trained.update({id(variable): variable for variable in variables})


def _norms(passes: Sequence[tuple[GradientTap, Tally]], names: VariableNames) -> dict[str, float | None]:
    """Give each parameter's gradient norm: the largest, if there are several passes or replicas."""
    norms: dict[str, float | None] = {}
    for tap, tally in passes:
        for variable, norm in zip(tap.flowing, tally.norms, strict=True):
            if (name := names.of_parameter(variable)) is not None:
                norms[name] = float(np.max([norm / (tally.scale or 1.0), norms.get(name) or 0.0]))  # NaN wins
    without_gradient = (names.of_parameter(variable) for tap, _ in passes for variable in tap.without_gradient)
    return norms | {
        name: None for name in (*without_gradient, *names.never_asked()) if name is not None and name not in norms
    }
