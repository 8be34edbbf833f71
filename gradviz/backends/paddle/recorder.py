"""Putting Paddle's hooks on for one run, and taking them off again."""

from __future__ import annotations

from contextlib import ExitStack

from gradviz.backends.paddle.answers import DynamicAnswers
from gradviz.backends.paddle.forward.hooks import Hooks
from gradviz.backends.paddle.measure import is_symbolic, is_tensor
from gradviz.backends.paddle.static.answers import StaticAnswers
from gradviz.backends.paddle.static.runs import Runs
from gradviz.record.backend import Answers, Interest
from gradviz.record.cpython.patches import Patches
from gradviz.record.edits import Edits
from gradviz.record.passes import pick_loss
from gradviz.record.run import Run


class PaddleRecorder:
    def __init__(self, run: Run, edits: Edits | None = None, earlier: Hooks | None = None) -> None:
        self._run = run
        self._edits = edits or Edits()
        self._earlier = earlier
        self._patches = Patches()
        self._undo = ExitStack()

    def __enter__(self) -> None:
        self._hooks = Hooks(self._run, self._edits)
        self._capture = self._hooks.capture
        self._runs = Runs(self._run, self._capture.state)
        for step in (self._restore, self._hooks.let_go, self._patches.close):
            self._undo.callback(step)
        self._capture.state.keep_streams()
        if self._earlier is not None:
            self._capture.state.go_back_to(self._earlier.capture.state)
        self._hooks.install(self._patches)
        self._runs.install(self._patches)

    def __exit__(self, *exception: object) -> None:
        self._undo.close()

    def interest(self, result: object) -> Interest:
        is_ours = is_tensor(pick_loss(result)) or is_symbolic(pick_loss(result))
        log, runs = self._capture.log, self._runs
        took_gradient = bool(log.passes) or runs.took_gradient
        return Interest(owns_result=is_ours, took_gradient=took_gradient, ops=len(log.steps) + runs.count)

    def stop(self, result: object, error: BaseException | None) -> Answers:
        self._capture.settle()
        self._patches.close()
        loss = pick_loss(result)
        if is_symbolic(loss) or (self._runs.count and not self._capture.log.passes and not is_tensor(loss)):
            self._capture.has_run_ops = True  # the copies of the program draw from the random streams
            return StaticAnswers(self._run, self._runs, loss, error)
        if self._runs.executions:
            self._run.note_unchecked("The code also ran a static program, which was not looked at.")
        return DynamicAnswers(self._hooks, result, error, PaddleRecorder)

    def _restore(self) -> None:
        # Without an op of this thread's, only another thread's draws would be rewound.
        if self._capture.has_run_ops or self._capture.log.steps or self._runs.count or self._earlier is not None:
            self._capture.state.restore()
