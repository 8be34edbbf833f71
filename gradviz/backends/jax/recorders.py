"""One run under JAX's hooks, from the patching to the trace."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from gradviz.backends import assemble
from gradviz.backends.edits import Edits
from gradviz.backends.jax import internals
from gradviz.backends.jax.bindings import Bindings
from gradviz.backends.jax.calls import Calls
from gradviz.backends.jax.capture import OWN_TAPE, Capture
from gradviz.backends.jax.compiled import compare_compiled_calls
from gradviz.backends.jax.exits import watch_exits
from gradviz.backends.jax.interception import RecordingTrace
from gradviz.backends.jax.measure import MEASURES, direction_like, is_array, shape_of, value_stats
from gradviz.backends.jax.parameters import Leaves, Naming
from gradviz.backends.jax.probes import verify_ops
from gradviz.backends.jax.recording import JaxRecording
from gradviz.backends.jax.state import State
from gradviz.backends.jax.sweeps import Sweeper
from gradviz.backends.jax.targets import WithParameters, wrt_leaves
from gradviz.backends.jax.training_loops import TrainingLoops
from gradviz.backends.jax.transforms import Transforms
from gradviz.backends.jax.vocabulary import FRAMEWORK, SPELLING
from gradviz.backends.links import link_reentries
from gradviz.backends.log import PassRecord, Step, Value, ancestry
from gradviz.backends.outcome import refuse_nothing_to_check
from gradviz.backends.passes import exit_behind, outer_passes, pick_loss
from gradviz.backends.patches import Patches
from gradviz.backends.protocol import Interest, read_after_run
from gradviz.errors import WrongValueError
from gradviz.trace.model import Trace
from gradviz.trace.roles import Role
from gradviz.trace.source import NO_STACK

if TYPE_CHECKING:
    from gradviz.backends.run import Run

_UNSEEN = "under remat, linearize, a library's while loop, or a cond or while loop under vmap"


class JaxRecorder:
    def __init__(self, run: Run, edits: Edits | None = None, earlier: JaxRecording | None = None) -> None:
        self._run = run
        self._edits = edits or Edits()
        self._earlier = earlier
        self._patches = Patches()
        self._recording = Patches()  # what ends with the checked code; the state is put back later
        self.capture = capture = Capture(run)
        self.calls, self._loops, self.state = Calls(capture), TrainingLoops(capture), State(capture)
        self.transforms = Transforms(capture, Sweeper(capture, self._edits))
        capture.trace = RecordingTrace(capture, self.calls, self._loops, self.state)
        self._target = run.target.call if isinstance(run.target.call, WithParameters) else None

    def __enter__(self) -> None:
        capture = self.capture
        if internals.current_trace() is not internals.EVAL_TRACE:
            return  # a check inside a transformed function: its values are tracers
        self.state.install(self._patches)
        if self._earlier is not None:
            for holder, slot, _ in self._earlier.first_values.values():
                self.state.first_values.save(holder, slot)
            self._earlier.first_values.go_back()
            self._earlier.run.randomness.restore()
        capture.before_first_op = self._keep_bindings
        self.calls.install(self._recording)
        self._loops.install(self._recording)
        self.transforms.install(self._recording)
        watch_exits(capture, self._recording)
        if self._target is not None:
            self._target.capture = capture
        elif self._run.options.wrt is None:
            capture.first_arguments = {}
        self._recording.enter_context(internals.under_trace(capture.trace))

    def __exit__(self, *exception: object) -> None:
        try:
            self._recording.close()
        finally:
            self._patches.close()

    def _keep_bindings(self) -> None:
        """Not on entry, which would slow the checks of other frameworks. No new array can have been stored yet."""
        target = self._run.target
        call = target.call if self._target is None else self._target.function
        self._patches.callback(Bindings([call, *target.names().values()], depth=4).restore)

    def interest(self, result: object) -> Interest:
        log, is_ours = self.capture.log, isinstance(pick_loss(result), jax.Array)
        return Interest(owns_result=is_ours, took_gradient=bool(log.passes), ops=len(log.steps))

    def finish(self, result: object, error: BaseException | None) -> JaxRecording:
        self._recording.close()
        if internals.current_trace() is not internals.EVAL_TRACE:
            raise WrongValueError("The check runs inside jit, grad or vmap: check that whole call from outside.")
        capture, log, run = self.capture, self.capture.log, self._run
        log.scope = None
        log.updates[:] = [update for update in log.updates if update.values]
        naming = Naming(capture, [run.target.names(), *(record.names for record in log.passes[:2])])
        returned = self._returned(pick_loss(result))
        link_reentries(log.steps, run.stacks, value_stats, log.passes)
        records = self._choose_passes(returned, result, error, naming)
        if error is None and not run.was_halted and not log.raised:
            self._refuse_misuse(records, result)
        naming.label_leaves()
        steps = self._shown_steps(records)
        trace = Trace(FRAMEWORK, unchecked=run.unchecked, toggles=self._edits.toggles, spelling=SPELLING)
        trace.cut_off = run.cut_off
        assemble.add_nodes(trace, steps, MEASURES)
        assemble.name_parameters(trace, log.holders)
        trace.updates = assemble.updates_of(log)
        recording = JaxRecording(self, run, trace, steps, records, error)
        recording.add_passes(trace, self._edits, as_run=True)
        if self._earlier is None:
            if run.options.verify:
                verify_ops(steps, trace, run)
            compare_compiled_calls(recording, self.calls.compiled)
        return recording

    def _returned(self, loss: Any) -> Value | None:
        capture = self.capture
        if (left := exit_behind(loss, capture.log)) is not None:
            return capture.value_of(np.asarray(loss), left)
        return capture.value_of(loss, NO_STACK) if is_array(loss) else None

    def _wrt(self, error: BaseException | None, naming: Naming) -> Leaves | None:
        if self._run.options.wrt is None:
            return None
        if self._target is not None:
            paths = naming.named(self._target.originals)
            return [(path, leaf) for (path, _), (_, leaf) in zip(paths, self._target.leaves, strict=True)]
        return read_after_run(self._run.options.wrt, lambda wrt: naming.named(wrt_leaves(wrt)), error is None)

    def _choose_passes(
        self, returned: Value | None, result: object, error: BaseException | None, naming: Naming
    ) -> list[PassRecord]:
        log, wrt = self.capture.log, self._wrt(error, naming)
        given = (self._target.name, self._target.leaves) if self._target is not None else None
        leaves = wrt if wrt is not None else naming.guess(returned, given) if returned else given[1] if given else []
        if not log.passes and (returned is None or not leaves or self._may_be_a_jacobian(returned, wrt)):
            log.passes += self.transforms.jacobians
        if returned is not None and leaves and self._is_a_loss(returned, result, leaves):
            log.updates.clear()  # those of an inner loop
            own = PassRecord([returned], [], returned.step.stack, OWN_TAPE, len(log.steps), by_user=False)
            own.sources = naming.hold(leaves, is_named=wrt is not None)
            records = [own]
        else:
            records = outer_passes(log.passes)
            others = naming.name_sources(records, wrt, self.state.paths())
            if wrt is not None or not records:
                naming.hold([(p or "params", x) for p, x in (others if records else leaves)], wrt is not None)
            if self.capture.has_unseen_gradients:
                self._run.note_unchecked(f"A gradient that is taken {_UNSEEN} was not checked as a pass of its own.")
        for record in records:
            if record.forward_mode or (not record.by_user and record.roots[0].live.size != 1):
                record.projected, record.seeds = True, [direction_like(root.live) for root in record.roots]
        return records

    def _may_be_a_jacobian(self, returned: Value, wrt: Leaves | None) -> bool:
        named = (self.capture.values.get(id(leaf)) for _, leaf in wrt or ())
        return returned.live.size != 1 and (wrt is None or not self.capture.lineage.versions.keys().isdisjoint(named))

    def _is_a_loss(self, returned: Value, result: object, leaves: Leaves) -> bool:
        """Whether the returned value is for gradviz to differentiate, though the code may have taken gradients too."""
        capture, passes, lineage = self.capture, self.capture.log.passes, self.capture.lineage
        if not passes:
            shapes = {shape_of(leaf) for _, leaf in leaves}
            looks_like_weights = returned.live.ndim and shape_of(returned.live) in shapes
            return not (capture.has_unseen_gradients and looks_like_weights)
        if passes == self.transforms.jacobians:
            return False
        given = {value for _, leaf in leaves if (value := capture.values.get(id(leaf))) is not None}
        kin = {parameter for value in given for parameter in lineage.versions.get(value, ())}
        results = {value for record in passes for value in record.results if value is not None}
        beside = set(ancestry([returned], set(results)))
        uses_gradients = returned in results or any(not results.isdisjoint(value.step.inputs) for value in beside)
        is_root = any(returned in record.roots for record in passes)
        if not kin:  # the code differentiates by something else, as for forces or a gradient penalty
            if lineage.is_updated(returned) or (self._run.options.wrt is None and (is_root or returned in results)):
                return False
            # A derivative that is zero everywhere has no history, so what its function read counts too.
            ends = [returned, *(root for record in passes for root in record.roots if uses_gradients)]
            return not given.isdisjoint(ancestry(ends)) and (uses_gradients or not capture.log.updates)
        handed_back = (capture.values.get(id(leaf)) for leaf in jax.tree_util.tree_leaves(result))
        trains = any(map(lineage.is_updated, [*handed_back, *given])) or bool(self.state.first_values)
        # An inner loop feeds its gradients, with the weights, to a new loss. A gradient's norm has gradients alone.
        trains_others = not (given - lineage.versions.keys()).isdisjoint(ancestry([returned]))
        uses_weights = trains_others or not given.isdisjoint(beside)
        return uses_gradients and uses_weights and returned.live.size == 1 and not (trains or is_root)

    def _refuse_misuse(self, records: Sequence[PassRecord], result: object) -> None:
        if not records and self.capture.has_unseen_gradients:
            raise WrongValueError(
                f"The code takes its gradient {_UNSEEN}, where gradviz cannot follow it: "
                "check the loss function itself, as in check(loss, params, batch)."
            )
        if not records and is_array(pick_loss(result)):
            raise WrongValueError(
                "No parameters were found: pass them as the loss function's first argument, or name them in `wrt`."
            )
        refuse_nothing_to_check(self.capture.log, records, result)

    def _shown_steps(self, records: Sequence[PassRecord]) -> list[Step]:
        """A pass's graph starts at its sources. The making of models and data, and metrics, are left out."""
        log = self.capture.log
        for step in (holder.versions[0].step for record in records if record.by_user for holder in record.sources):
            step.op, step.role, step.inputs, step.call = "Input", Role.INPUT, [], None
        steps = assemble.forward_steps(log, records)
        if not records:
            return steps
        tapes = {record.tape for record in records if record.by_user}
        weights = {holder.versions[0] for holder in log.holders if holder.weight is not None}
        reached = set() if tapes else set(weights)
        wanted = {raised.step for raised in log.raised}
        for step in steps:
            if not tapes.isdisjoint(step.tapes) or not reached.isdisjoint(step.inputs):
                wanted.add(step)
                reached.update(() if tapes else step.outputs)
        ends = [value for step in wanted if step for value in step.inputs]
        ends += [
            *weights,
            *(v for update in log.updates for v in update.values),
            *(v for r in records for v in r.roots),
        ]
        wanted.update(value.step for value in ancestry(ends))
        return [step for step in steps if step in wanted]
