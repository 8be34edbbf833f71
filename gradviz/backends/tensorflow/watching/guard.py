"""The guard around one step: its hooks, and the reading that they add up to."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

import tensorflow as tf

from gradviz.backends.tensorflow import internals
from gradviz.backends.tensorflow.forward.replicas import follow_replicas
from gradviz.backends.tensorflow.watching.gradients import GradientTaps
from gradviz.backends.tensorflow.watching.matrices import MatrixTaps
from gradviz.backends.tensorflow.watching.naming import VariableNames
from gradviz.backends.tensorflow.watching.refusals import refuse_session, refuse_surroundings
from gradviz.backends.tensorflow.watching.tapped_functions import TappedFunctions
from gradviz.backends.tensorflow.watching.team import team_of
from gradviz.backends.tensorflow.watching.undo import Snapshot
from gradviz.record.backend import Team
from gradviz.record.cpython.patches import Patches
from gradviz.record.readings import Reading, StepCall

_OF_A_DERIVATIVE = re.compile(r"(Detected at node '?|\{\{node )(\S*/)?(gradient_tape|gradients)/")


class TensorFlowGuard:
    def __init__(self, wrt: object, names: Callable[[], Mapping[str, object]]) -> None:
        self._names = VariableNames(wrt, names)
        self._snapshot = Snapshot()
        self._functions = TappedFunctions()
        self._gradients = GradientTaps(self._functions)
        self._matrices = MatrixTaps(self._functions, lambda: self._gradients.is_differentiating)
        self._has_ended = False  # the last step ran to its end, so the collectives are still in order

    @contextmanager
    def around(self, call: StepCall, reading: Reading) -> Iterator[None]:
        refuse_surroundings()
        self._has_ended = False
        try:
            with Patches() as patches:
                patches.wrap(*internals.SESSION_RUN, refuse_session)
                follow_replicas(patches)
                self._snapshot.install(patches)
                self._functions.install(patches, self._matrices.watching)
                self._gradients.install(patches, reading)
                if reading.is_sampled:
                    patches.enter_context(self._matrices.watching())
                yield
            self._has_ended = True
        except tf.errors.OpError as error:
            if reading.backward_error is None and _OF_A_DERIVATIVE.search(error.message):
                reading.has_pass, reading.backward_error = True, error
            raise
        finally:
            self._gradients.fill_in(reading, self._names)
            if reading.is_sampled and reading.has_pass:
                reading.conditions = self._matrices.conditions(self._snapshot.values(), self._names)

    def undo(self, call: StepCall) -> None:
        self._snapshot.restore()

    def accept(self) -> None:
        self._snapshot.clear()
        self._matrices.clear()

    def team(self) -> Team | None:
        return team_of(self._gradients.strategy) if self._has_ended else None
