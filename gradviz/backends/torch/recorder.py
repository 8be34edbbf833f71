"""Putting PyTorch's hooks on for one run, and taking them off again."""

from __future__ import annotations

from contextlib import ExitStack

import torch

from gradviz.backends.torch.answers import TorchAnswers
from gradviz.backends.torch.forward.calls import Modes, grad_mode_kept
from gradviz.backends.torch.forward.hooks import Hooks
from gradviz.record.backend import Interest
from gradviz.record.cpython.patches import Patches
from gradviz.record.edits import Edits
from gradviz.record.passes import pick_loss
from gradviz.record.run import Run


class TorchRecorder:
    def __init__(self, run: Run, edits: Edits | None = None, earlier: Hooks | None = None) -> None:
        self._run = run
        self._edits = edits or Edits()
        self._earlier = earlier
        self._patches = Patches()
        self._undo = ExitStack()

    def __enter__(self) -> None:
        self._hooks = Hooks(self._run, self._edits, self._earlier)
        self._capture = self._hooks.capture
        for action in (
            self._capture.state.memories.keep_only_saved,
            self._restore,
            self._hooks.let_go,
            self._patches.close,
        ):
            self._undo.callback(action)
        self._undo.enter_context(grad_mode_kept())
        self._capture.state.keep_streams()
        if self._earlier is not None:
            self._enter_modes(self._earlier.capture.modes)
            self._capture.state.go_back_to(self._earlier.capture.state, self._earlier.capture.run.rehearsal.objects)
        self._hooks.install(self._patches)

    def __exit__(self, *exception: object) -> None:
        self._undo.close()

    def interest(self, result: object) -> Interest:
        is_tensor = issubclass(type(pick_loss(result)), torch.Tensor)
        log = self._capture.log
        return Interest(owns_result=is_tensor, took_gradient=bool(log.passes), ops=len(log.steps))

    def stop(self, result: object, error: BaseException | None) -> TorchAnswers:
        self._patches.close()
        return TorchAnswers(self._hooks, result, error, TorchRecorder)

    def _enter_modes(self, modes: Modes) -> None:
        """Run the code as the first run did, whichever modes are on around the rerun."""
        self._undo.enter_context(torch.inference_mode(modes.is_inference))
        torch.set_grad_enabled(modes.has_grad)

    def _restore(self) -> None:
        if self._capture.has_run_ops or self._earlier is not None:  # else another thread's draws would be rewound
            self._capture.state.move_back((self._earlier.capture.run if self._earlier else self._run).rehearsal.objects)
            self._capture.state.restore()
        if self._capture.state.has_lost_gradients:
            self._run.rehearsal.notes.append("The device had no room to put back every `.grad`: some are now None.")
