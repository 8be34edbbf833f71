"""All the hooks of one run."""

from __future__ import annotations

from typing import Any

import torch

from gradviz.backends.torch import internals
from gradviz.backends.torch.backward.own_graph import PassHooks
from gradviz.backends.torch.compiled import TorchCompiledCalls
from gradviz.backends.torch.forward.capture import Capture
from gradviz.backends.torch.forward.custom import CustomFunctions
from gradviz.backends.torch.forward.distributed import Distributed
from gradviz.backends.torch.forward.keras_hooks import KerasHooks
from gradviz.backends.torch.forward.loaders import Loaders
from gradviz.backends.torch.forward.mode import Mode
from gradviz.backends.torch.forward.modules import Modules
from gradviz.backends.torch.forward.sharding import Sharding
from gradviz.backends.torch.forward.updates import UpdateHooks
from gradviz.record.cpython.imports import once_imported
from gradviz.record.cpython.patches import Patches
from gradviz.record.edits import Edits
from gradviz.record.run import Run
from gradviz.trace.model import Trace


class Hooks:
    def __init__(self, run: Run, edits: Edits, earlier: Hooks | None) -> None:
        self.edits = edits
        self.capture = Capture(run)
        self.update_hooks = UpdateHooks(self.capture)
        self.sharding = Sharding(self.capture)
        self.pass_hooks = PassHooks(self.capture, self.update_hooks, self.sharding, edits)
        self.modules = Modules(self.capture)
        self.compiled = TorchCompiledCalls(self.capture)
        self.distributed = Distributed(run)
        self.loaders: Loaders = Loaders(self.capture, earlier.loaders if earlier else None)

    def install(self, patches: Patches) -> None:
        capture, pass_hooks = self.capture, self.pass_hooks
        self.sharding.install()
        for part in (capture.regions, self.update_hooks, pass_hooks, self.modules, self.loaders):
            part.install(patches)
        self.distributed.install(patches)
        patches.wrap(torch, "cond", _take_branch)
        CustomFunctions(capture, pass_hooks).install(patches)
        keras = KerasHooks(capture, self.update_hooks)
        patches.enter_context(once_imported("keras", lambda: keras.install(patches)))
        patches.enter_context(once_imported(internals.DYNAMO, lambda: self.compiled.install(patches)))
        Mode(capture, pass_hooks, self.update_hooks).install(patches)

    def compare_compiled(self, trace: Trace) -> None:
        """Compare the compiled calls. The hooks are off by now, so the modules' state is saved beforehand."""
        if self.compiled.calls and self.sharding.allows_compiled_calls() and self.distributed.allows_compiled_calls():
            for module in self.modules.called.values():
                self.capture.state.keep_module(module)
            self.compiled.compare(trace)

    def let_go(self) -> None:
        """Let go of the code's tensors and their graph, and keep the elements."""
        with internals.unseen():
            self.capture.state.memories.settle()
            self.sharding.end()
            self.capture.values.release()
        self.capture.observer.close()

    def free(self) -> None:
        self.capture.state.clear()
        self.capture.values.hooks.clear()
        self.compiled.calls.clear()
        self.pass_hooks.finished.clear()
        self.loaders.batches.clear()
        self.modules.called.clear()
        self.modules.parameters.clear()
        self.modules.places.clear()
        self.update_hooks.optimizers.clear()
        self.update_hooks.prepared.clear()


def _take_branch(original: Any, pred: Any, true_fn: Any, false_fn: Any, operands: Any = ()) -> Any:
    """Stand in for `torch.cond`, which compiles its branches and so would hide their ops."""
    return (true_fn if pred else false_fn)(*operands)
