"""All of the backend's hooks for one run, installed and undone together."""

from __future__ import annotations

from gradviz.backends.tensorflow import internals
from gradviz.backends.tensorflow.backward.jacobians import Jacobians
from gradviz.backends.tensorflow.backward.observer import Observer
from gradviz.backends.tensorflow.backward.tapes import Tapes
from gradviz.backends.tensorflow.forward.capture import Capture
from gradviz.backends.tensorflow.forward.draws import Draws
from gradviz.backends.tensorflow.forward.functions import Functions
from gradviz.backends.tensorflow.forward.keras_hooks import KerasHooks
from gradviz.backends.tensorflow.forward.numerics import NumericsChecks
from gradviz.backends.tensorflow.forward.op_hooks import OpHooks
from gradviz.backends.tensorflow.forward.replicas import Replicas
from gradviz.backends.tensorflow.forward.vectorised import VectorisedGradients
from gradviz.backends.tensorflow.forward.wrappers import Wrappers
from gradviz.backends.tensorflow.graphs.sessions import Sessions
from gradviz.backends.tensorflow.state import Streams
from gradviz.record.cpython.patches import Patches
from gradviz.record.edits import Edits
from gradviz.record.run import Run


class Hooks:
    def __init__(self, run: Run, edits: Edits, earlier: Hooks | None = None) -> None:
        """With `earlier`, the run repeats that one: same draws, same streams, same layer names."""
        streams = Streams(earlier.capture.streams if earlier else None)
        self.capture: Capture = Capture(run, streams, Draws(earlier.capture.draws if earlier else None))
        self.numerics = NumericsChecks(self.capture)
        self.observer = Observer(self.capture)
        self._ops = OpHooks(self.capture, self.observer)
        self.tapes = Tapes(self.capture, self.observer, edits)
        self.vectorised = VectorisedGradients(self.capture)
        self.keras: KerasHooks = KerasHooks(self.capture, earlier.keras if earlier else None)
        self.functions = Functions(self.capture, self.keras.called)
        self.sessions = Sessions(self.capture)

    def install(self, patches: Patches) -> None:
        self.install_for_replay(patches)
        for part in (self.tapes, Wrappers(self.capture, self.observer), self.functions, self.keras, self.sessions):
            part.install(patches)
        Jacobians(self.capture, self.observer, self.tapes).install(patches)
        self.vectorised.install(patches)
        Replicas(self.capture).install(patches)

    def install_for_replay(self, patches: Patches) -> None:
        """Install only what observes derivatives and keeps the user's state, whatever a custom rule does."""
        self.numerics.install(patches)
        patches.callback(self._restore_variables)
        self._ops.install(patches)
        self.observer.install(patches)

    def _restore_variables(self) -> None:
        with internals.eager_mode():
            self.capture.variables.restore()
