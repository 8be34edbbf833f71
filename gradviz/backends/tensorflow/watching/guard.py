"""The guard around one step: its hooks, and the reading that they add up to."""

from __future__ import annotations

import math
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

from gradviz.backends.tensorflow import internals, state
from gradviz.backends.tensorflow.forward.replicas import follow_replicas
from gradviz.backends.tensorflow.watching.batches import Batches
from gradviz.backends.tensorflow.watching.calls import GraphCall
from gradviz.backends.tensorflow.watching.draws import Draws
from gradviz.backends.tensorflow.watching.gradients import GradientTaps
from gradviz.backends.tensorflow.watching.matrices import MatrixTaps
from gradviz.backends.tensorflow.watching.naming import VariableNames
from gradviz.backends.tensorflow.watching.passes import GradientTap, Passes
from gradviz.backends.tensorflow.watching.refusals import refuse_surroundings, refuse_training_session
from gradviz.backends.tensorflow.watching.tallies import tally_now
from gradviz.backends.tensorflow.watching.team import team_of
from gradviz.backends.tensorflow.watching.tracing import Tracing
from gradviz.backends.tensorflow.watching.undo import Snapshot, values_of
from gradviz.backends.tensorflow.watching.untapped import UntappedPass, untapped_pass
from gradviz.backends.tensorflow.watching.updates import Updates
from gradviz.record.backend import Team
from gradviz.record.cpython.imports import once_imported
from gradviz.record.cpython.patches import Patches
from gradviz.record.readings import Abort, Reading, StepCall

_OF_A_DERIVATIVE = re.compile(r"(Detected at node '?|\{\{node )(\S*/)?(gradient_tape|gradients)/")
_LOSS_UNSEEN = (
    "The loss is not tested for NaN and Inf, since it cannot be read from outside the step's tf.function. If that has "
    "run before it was watched, define it again, or compile the model again."
)


class TensorFlowGuard:
    """The `Guard` for eager code and tf.functions. Its parts each hook one thing, and it decides when a step ends."""

    def __init__(self, wrt: object, names: Callable[[], Mapping[str, object]]) -> None:
        self._names = VariableNames(wrt, names)
        self._snapshot = Snapshot()
        self._tracing = Tracing()
        self._batches = Batches()
        self._draws = Draws(self._tracing)
        self._passes = Passes()
        self._gradients = GradientTaps(self._passes, self._tracing, self._draws.tap_graph, self._settle)
        self._updates = Updates(self._snapshot, self._names, self._passes, self._settle)
        self._matrices = MatrixTaps(self._tracing, lambda: self._gradients.is_differentiating)
        self._reading = Reading(False)
        self._in_replicas = 0
        self._has_ended = False  # the last step ran to its end or all left it together, so the collectives are in order

    @contextmanager
    def around(self, call: StepCall, reading: Reading) -> Iterator[None]:
        refuse_surroundings()
        self._reading, self._has_ended = reading, False
        try:
            with Patches() as patches:
                self._install(patches, reading)
                yield
            self._has_ended = True
        except Abort:
            self._has_ended = True
            raise
        finally:
            if self._trains:  # else the step may be another framework's, and so may `wrt`
                self._passes.fill_in(self._names)
                self._updates.fill_in()
                reading.other_draws = self._draws.lost
                if reading.is_sampled:
                    reading.conditions = self._matrices.conditions(self._snapshot.values(), self._names)

    def undo(self, call: StepCall) -> None:
        """Put the variables back, and make the call one that gets the same batches and draws again."""
        self._snapshot.restore()
        self._tracing.retracing.doubt_step()
        if givers := [each for each in (self._batches.for_replay(), self._draws.for_replay()) if each is not None]:
            call.function = _with_patches(givers, call.function)
            if (target := call.target) is not None:
                again = target.call_again and _with_patches(givers, target.call_again)
                roots = target.roots or (target.call,)
                call.target = replace(target, call=_with_patches(givers, target.call), call_again=again, roots=roots)

    def accept(self) -> None:
        for part in (self._snapshot, self._matrices, self._batches, self._draws, self._gradients, self._passes):
            part.clear()

    def team(self) -> Team | None:
        return team_of(self._passes.strategy) if self._has_ended else None

    @property
    def _trains(self) -> bool:
        """Whether the step has taken a pass, or applied the gradients of earlier steps."""
        return self._reading.has_pass or (self._reading.has_update and self._updates.is_expected)

    def _install(self, patches: Patches, reading: Reading) -> None:
        patches.wrap(*internals.SESSION_RUN, refuse_training_session)
        patches.wrap(*internals.CALL_GRAPH, self._call_graph)
        patches.wrap(*internals.RUN_REPLICAS, self._run_replicas)
        patches.wrap(*internals.NEW_TAPE, self._new_tape)
        follow_replicas(patches)
        self._snapshot.install(patches)
        self._draws.install(patches)
        self._tracing.install(patches, self._matrices.watching)
        self._passes.begin_step(reading)
        self._gradients.install(patches, reading)
        self._updates.install(patches, reading)
        if reading.is_sampled:
            self._matrices.install(patches)
        patches.enter_context(once_imported("keras", partial(self._install_keras, patches)))
        patches.enter_context(once_imported("tf_keras", partial(self._install_legacy_keras, patches)))

    def _install_keras(self, patches: Patches) -> None:
        if sys.modules["keras"].backend.backend() == "tensorflow":
            self._gradients.install_keras(patches)
            self._updates.install_keras(patches)

    def _install_legacy_keras(self, patches: Patches) -> None:
        self._gradients.install_legacy_keras(patches)
        self._updates.install_legacy_keras(patches)

    def _new_tape(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        """Take the first eager tape for the end of the set-up."""
        if tf.executing_eagerly():
            self._snapshot.end_set_up()
        return original(*args, **kwargs)

    def _run_replicas(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        self._in_replicas += 1
        try:
            results = original(*args, **kwargs)
        finally:
            self._in_replicas -= 1
        self._settle()
        return results

    def _settle(self) -> None:
        """Tell of a new pass, and end the step if it is bad.

        Replicas wait for each other, so that happens only once all have returned. Workers agree first.
        """
        if self._in_replicas or not tf.executing_eagerly():
            return
        reading = self._reading
        if has_new_pass := self._passes.take_new_pass():
            reading.note_pass()
        is_bad = reading.bad_loss or reading.bad_weight
        is_bad |= reading.loss_scale is None if reading.bad_gradient else reading.bad_state
        if (team := team_of(self._passes.strategy)) is not None:
            is_bad = has_new_pass and bool(team.gather(np.array([is_bad], np.int32)).any())
        if is_bad and self._trains:
            reading.abort()

    def _call_graph(self, original: Any, function: Any, tensor_inputs: Any, captured_inputs: Any) -> Any:
        """Save what a graph will write, run it, and judge its passes and updates."""
        if not tf.executing_eagerly():
            return original(function, tensor_inputs, captured_inputs)
        call, reading = GraphCall(function, [*tensor_inputs, *captured_inputs]), self._reading
        taps = [tap for tap, _ in call.outlets(GradientTap)]
        untapped = None if any(tap.is_pass for tap in taps) else untapped_pass(call)
        has_pass = untapped is not None or any(tap.is_pass for tap in taps)
        if has_pass or taps:
            self._snapshot.end_set_up()
        if not has_pass and call.weights and (taps or self._updates.is_expected):
            reading.note_update()
        before = self._snapshot.keep(call.written)
        inputs = self._batches.relayed_inputs(call) if has_pass else call.inputs
        run = partial(self._run, original, call, inputs, len(tensor_inputs))
        if untapped is not None:
            result = self._run_untapped(run, call, untapped, before)
        else:
            result = run()
            self._updates.note_written(call.written if self._trains else [])
        self._settle()
        return result

    def _run(self, original: Any, call: GraphCall, inputs: list[Any], argument_count: int) -> Any:
        """Run a graph, and read its outlets and the weights that it wrote."""
        reading = self._reading
        self._passes.reset_outlets(call)
        try:
            result = original(call.function, inputs[:argument_count], inputs[argument_count:])
        except tf.errors.OpError as error:
            if reading.backward_error is None and _OF_A_DERIVATIVE.search(error.message):
                reading.backward_error = error
                reading.note_pass()
                self._draws.lost = self._draws.lost or next(iter(call.random_ops), "")
            raise
        self._passes.read_outlets(call)
        self._draws.note_call(call)
        if reading.is_sampled:
            self._matrices.read_outlets(call)
        return result

    def _run_untapped(
        self, run: Callable[[], Any], call: GraphCall, untapped: UntappedPass, before: list[tuple[Any, Any]]
    ) -> Any:
        """Run a graph whose pass has no taps. Its gradients are computed aside, for a sample or a bad step."""
        reading = self._reading
        sums = untapped.loss_sums(call)
        if reading.is_sampled:
            self._passes.note_aside(untapped.gradients(call), is_bad_step=False)
        result = run()
        losses, scale = untapped.losses_in(result), self._updates.scale_of_skip(call.written)
        if not (losses or sums):
            reading.untested = _LOSS_UNSEEN
        tally = tally_now(losses, scale, [])
        is_spoilt = not all(math.isfinite(value) for _, value in values_of(sums))
        bad_loss = tally.bad_loss or is_spoilt
        tally = replace(tally, bad_loss=bad_loss, bad_gradient=scale is not None, runs=untapped.most_runs)
        self._passes.note_untapped(tally, call.weights)
        self._updates.note_written(call.written)
        if reading.bad_weight or reading.bad_loss:
            for variable, value in before:
                state.write(variable, value)
            self._passes.note_aside(untapped.gradients(call), is_bad_step=True)
        return result


def _with_patches(installers: Sequence[Callable[[Patches], None]], function: Callable[..., Any]) -> Callable[..., Any]:
    """Make a function that runs `function` with what the installers patch."""

    def run(*args: Any, **kwargs: Any) -> Any:
        with Patches() as patches:
            for install in installers:
                install(patches)
            return function(*args, **kwargs)

    return run
