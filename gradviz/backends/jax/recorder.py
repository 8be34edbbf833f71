"""Putting JAX's hooks on for one run, and taking them off again."""

from __future__ import annotations

from functools import partial

import jax

from gradviz.backends.jax import internals
from gradviz.backends.jax.answers import JaxAnswers
from gradviz.backends.jax.backward.differentiation import Sweeper
from gradviz.backends.jax.backward.transforms import Transforms
from gradviz.backends.jax.forward.calls import Calls
from gradviz.backends.jax.forward.capture import Capture
from gradviz.backends.jax.forward.exits import watch_exits
from gradviz.backends.jax.forward.inner_loops import InnerLoops
from gradviz.backends.jax.forward.interception import RecordingTrace
from gradviz.backends.jax.forward.training_loops import TrainingLoops
from gradviz.backends.jax.state import FirstValues, State
from gradviz.backends.jax.targets import WithParameters
from gradviz.errors import WrongValueError
from gradviz.record.backend import Interest
from gradviz.record.cpython.patches import Patches
from gradviz.record.edits import Edits
from gradviz.record.modes import watch_modes
from gradviz.record.passes import pick_loss
from gradviz.record.run import Run


class JaxRecorder:
    def __init__(
        self, run: Run, edits: Edits | None = None, earlier: FirstValues | None = None, mesh: object = None
    ) -> None:
        """A second run begins with the `earlier` one's variables, under the `mesh` that was set around that one."""
        self._mesh = internals.mesh_in_force() if earlier is None else mesh
        self._run = run
        self._earlier = earlier
        self._patches = Patches()
        self._recording = Patches()  # what ends with the checked code; the state is put back later
        self._capture = capture = Capture(run)
        self._calls = Calls(capture)
        self._loops = TrainingLoops(capture)
        self._state = State(capture)
        self._inner_loops = InnerLoops(capture, self._state.first_values)
        self._transforms = Transforms(capture, Sweeper(capture, edits or Edits()), self._inner_loops.note_pass)
        capture.trace = RecordingTrace(capture, self._calls, self._loops, self._state)
        self._target = run.target.call if isinstance(run.target.call, WithParameters) else None

    def __enter__(self) -> None:
        capture = self._capture
        if internals.current_trace() is not internals.EVAL_TRACE:
            return  # a check inside a transformed function: its values are tracers
        self._state.install(self._patches)
        self._patches.enter_context(internals.under_mesh(self._mesh))
        internals.allow_set_mesh(self._recording, lambda: capture.levels() == [] and not capture.is_differentiating)
        if self._earlier is not None:
            for holder, slot, _ in self._earlier.values():
                self._state.first_values.save(holder, slot)
            self._earlier.go_back()
        self._calls.install(self._recording)
        self._loops.install(self._recording)
        self._transforms.install(self._recording)
        watch_exits(capture, self._recording)
        for module in ("flax.linen", "flax.nnx", "equinox.nn", "keras"):
            watch_modes(self._recording, module, capture.log, lambda array: capture.values.get(id(array)))
        if self._target is not None:
            self._target.capture = capture
            self._inner_loops.install()
        elif self._run.options.wrt is None:
            capture.first_arguments = {}
        self._recording.enter_context(internals.under_trace(capture.trace))

    def __exit__(self, *exception: object) -> None:
        try:
            self._recording.close()
        finally:
            self._patches.close()

    def interest(self, result: object) -> Interest:
        log = self._capture.log
        is_ours = isinstance(pick_loss(result), jax.Array)
        return Interest(owns_result=is_ours, took_gradient=bool(log.passes), ops=len(log.steps))

    def stop(self, result: object, error: BaseException | None) -> JaxAnswers:
        self._recording.close()
        if internals.current_trace() is not internals.EVAL_TRACE:
            raise WrongValueError("The check runs inside jit, grad or vmap: check that whole call from outside.")
        hooks = (self._calls, self._transforms, self._state, self._inner_loops)
        return JaxAnswers(self._capture, hooks, result, error, partial(JaxRecorder, mesh=self._mesh))
