"""All the hooks of one run in dynamic mode."""

from __future__ import annotations

from gradviz.backends.paddle.backward.own_graph import PassHooks
from gradviz.backends.paddle.compiled import ToStaticCalls
from gradviz.backends.paddle.forward.capture import Capture
from gradviz.backends.paddle.forward.crossings import Crossings
from gradviz.backends.paddle.forward.custom import CustomRules
from gradviz.backends.paddle.forward.flags import Flags
from gradviz.backends.paddle.forward.layers import Layers
from gradviz.backends.paddle.forward.updates import UpdateHooks
from gradviz.record.cpython.patches import Patches
from gradviz.record.edits import Edits
from gradviz.record.run import Run


class Hooks:
    def __init__(self, run: Run, edits: Edits) -> None:
        self.edits = edits
        self.capture = Capture(run)
        self.updates = UpdateHooks(self.capture)
        self.pass_hooks = PassHooks(self.capture, self.updates, edits)
        self.layers = Layers(self.capture)
        self.compiled = ToStaticCalls(self.capture)
        self.capture.keeper.repeats_passes = bool(edits.toggles)
        self.capture.values.id_tables += [self.updates.inspected, self.layers.fed]

    def install(self, patches: Patches) -> None:
        others = Crossings(self.capture, self.updates), Flags(self.capture, self.updates), CustomRules(self.capture)
        for part in (self.capture, self.updates, self.pass_hooks, self.layers, self.compiled, *others):
            part.install(patches)

    def let_go(self) -> None:
        """Let go of the code's tensors and their graph, and keep the elements."""
        self.capture.values.release()
        self.capture.observer.close()

    def free(self) -> None:
        self.capture.state.clear()
        for table in (self.compiled.calls, self.layers.called, self.layers.places, self.updates.optimizers):
            table.clear()
