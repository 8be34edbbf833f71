"""What JAX's backend tells the core about a run that has ended."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager

import jax

from gradviz.backends.jax import dead_results, internals
from gradviz.backends.jax.backward.differentiation import descent
from gradviz.backends.jax.backward.passes import JaxDifferentiator
from gradviz.backends.jax.backward.transforms import Transforms
from gradviz.backends.jax.compiled import Comparison, compare_compiled_calls
from gradviz.backends.jax.errors import advised
from gradviz.backends.jax.forward.calls import Calls
from gradviz.backends.jax.forward.capture import Capture
from gradviz.backends.jax.forward.inner_loops import InnerLoops
from gradviz.backends.jax.guessing import Candidate, guess_parameters
from gradviz.backends.jax.log_types import JaxHolder, JaxLog, JaxPass, JaxStep, JaxValue, op_of
from gradviz.backends.jax.loss import ReturnedValue
from gradviz.backends.jax.measure import gradient_like, has_numbers, is_array, measures_by
from gradviz.backends.jax.meter import samples_of
from gradviz.backends.jax.parameters import Naming
from gradviz.backends.jax.probes import verify_ops
from gradviz.backends.jax.remains import as_held
from gradviz.backends.jax.state import FirstValues, State
from gradviz.backends.jax.targets import WithParameters, wrt_leaves
from gradviz.backends.jax.trees import Leaves
from gradviz.backends.jax.vocabulary import CONVENTIONS, FRAMEWORK, SPELLING
from gradviz.errors import WrongStateError, WrongValueError
from gradviz.listing import first_few
from gradviz.record import assemble
from gradviz.record.assemble import Measures
from gradviz.record.backend import Answers, Recorder
from gradviz.record.edits import Edits
from gradviz.record.ending import causes_of, first_failure
from gradviz.record.failures import describe
from gradviz.record.log import OWN_TAPE, ancestry
from gradviz.record.movement import Gauge
from gradviz.record.passes import pick_loss
from gradviz.record.request import read_after_run
from gradviz.record.run import Run
from gradviz.trace.model import Failure, FailureKind, Toggles, Trace
from gradviz.trace.roles import Role
from gradviz.trace.stats import Array, Stats

_UNSEEN = "under remat, linearize, a library's while loop, or a branch or while loop under vmap"
_OUT_OF_REACH = (
    "Toggles do not reach the derivatives that JAX takes itself, such as an inner `jacrev`: "
    "edit the code to see their effect on those."
)


class JaxAnswers(Answers):
    _differentiator: JaxDifferentiator  # the latest

    def __init__(
        self,
        capture: Capture,
        hooks: tuple[Calls, Transforms, State, InnerLoops],
        result: object,
        error: BaseException | None,
        make_recorder: Callable[..., Recorder],
    ) -> None:
        super().__init__(capture.run, capture.log, result, error, capture.keeper)
        self._capture = capture
        self._calls, self._transforms, self._state, self._inner_loops = hooks
        self._make_recorder = make_recorder
        self._first_values = FirstValues(self._state.first_values)
        self._records: Sequence[JaxPass] = ()
        self._leaves: Leaves = []  # the parameters, by `wrt` or by a guess
        self._tied: Sequence[str] = ()  # the names between which the guess could not choose
        log = self.log
        call = self.run.target.call
        # Adding something that no gradient went into is no update, unless a real one comes with it.
        log.updates[:] = [update for update in log.updates if update.values]
        self._target = call if isinstance(call, WithParameters) else None
        self._namespaces = [self.run.target.names(), *(record.names for record in log.passes[:2])]
        self._naming = Naming(capture, self._namespaces)
        self._result = ReturnedValue(capture, result, self._transforms.jacobians, bool(self._first_values))
        self._wrt = self._read_wrt()

    def reading(self) -> AbstractContextManager[object]:
        return internals.under_mesh(self._capture.mesh)

    def shape_of(self, value: JaxValue) -> tuple[int, ...]:
        return tuple(value.live.shape)

    def stats_of(self, value: JaxValue) -> Stats | None:
        return self._capture.meter.of_value(value)

    def loss_to_differentiate(self) -> JaxValue | None:
        returned = self._result.value
        wrt = self._wrt
        if wrt is None:
            first_argument = None if self._target is None else Candidate(self._target.name, self._target.leaves)
            self._leaves, self._tied = guess_parameters(self._capture, returned, first_argument, self._namespaces)
        else:
            self._leaves = wrt
        leaves = self._leaves
        if not self.log.passes and (returned is None or not leaves or self._result.may_be_a_jacobian(returned, wrt)):
            self.log.passes += self._transforms.jacobians
        if returned is not None and leaves and self._result.is_a_loss(returned, leaves):
            return returned
        if self.error is None and self._inner_loops.cut_back():
            self._calls.compiled[:] = [call for call in self._calls.compiled if call.end <= len(self.log.steps)]
        return None

    def passes_to_report(self, own: JaxPass | None) -> list[JaxPass]:
        if own is not None:
            self.log.updates.clear()  # those of an inner loop
            return [own]
        if self._capture.has_unseen_gradients:
            self.run.note_unchecked(f"A gradient that is taken {_UNSEEN} was not checked as a pass of its own.")
        return super().passes_to_report(own)

    def name_parameters(self, records: Sequence[JaxPass]) -> Sequence[JaxHolder]:
        self._records = records
        naming = self._naming
        is_named = self._wrt is not None
        if not records:
            naming.hold([(path or "params", leaf) for path, leaf in self._leaves], is_named)
        elif records[0].by_user:
            naming.hold(naming.name_sources(records, self._wrt, self._state.paths()), is_named)
        else:
            records[0].sources = naming.hold(self._leaves, is_named)
        return self.log.holders

    def seed_from(self, direction: Array, root: JaxValue) -> jax.Array | None:
        return gradient_like(direction, root.live)

    def refuse_misuse(self, records: Sequence[JaxPass]) -> None:
        if not records and self._capture.has_unseen_gradients:
            raise WrongValueError(
                f"The code takes its gradient {_UNSEEN}, where gradviz cannot follow it: "
                "check the loss function itself, as in check(loss, params, batch)."
            )
        if not records and self._tied and is_array(pick_loss(self.result)):
            names = first_few([f"`{name}`" for name in self._tied], 4)
            raise WrongValueError(
                f"The loss reads {names}, and any of them may be the parameters: name those in `wrt`."
            )
        if not records and is_array(pick_loss(self.result)):
            raise WrongValueError(
                "No parameters were found: pass them as the loss function's first argument, or name them in `wrt`."
            )
        super().refuse_misuse(records)

    def label_leaves(self, records: Sequence[JaxPass]) -> None:
        self._naming.label_leaves()

    def is_optimizer_op(self, step: JaxStep) -> bool:
        return any(frame._function == "update_fn" and "optax" in frame.file for frame in step.stack.library_frames)

    def is_thrown_away(self, new_weight: JaxValue, record: JaxPass) -> bool:
        if self._first_values or self.run.was_halted:  # an optimizer of NNX or Keras stores the weights itself
            return False
        return dead_results.is_thrown_away(new_weight.step.stack, record.stack, self.run.stacks.lines)

    def empty_trace(self) -> Trace:
        return Trace(FRAMEWORK, conventions=CONVENTIONS, spelling=SPELLING)

    def shown_steps(self, records: Sequence[JaxPass]) -> list[JaxStep]:
        return _shown_steps(self.log, records)

    def measures(self, trace: Trace) -> Measures:
        return measures_by(self.stats_of)

    def differentiator(self, edits: Edits, as_run: bool) -> JaxDifferentiator:
        self._differentiator = JaxDifferentiator(self._capture, self._transforms, edits, as_run)
        return self._differentiator

    def gauge(self) -> Gauge:
        dropped = {holder for record in self._records if record.dropped for holder in record.sources}
        kept = (each for each in self._capture.lineage.parameters if each.holders and dropped.isdisjoint(each.holders))
        newest = {holder: value for each in kept for value in [each.newest] for holder in each.holders}
        recall = self.keeper.recall
        recall.offer(each.holders[0].versions[0] for each in self._capture.lineage.parameters if each.holders)

        def recorded(value: JaxValue) -> jax.Array | None:
            return value.live if has_numbers(value.live) and not value.is_gone else None

        def current(holder: JaxHolder) -> jax.Array | None:
            recall.offer([value := newest.get(holder, holder.versions[0])])
            return recorded(value)

        return Gauge(recorded, current, samples_of, self._capture.meter.distances)

    def failure(self, trace: Trace) -> Failure | None:
        return self._failure(trace, self.error)

    def verify(self, trace: Trace, steps: Sequence[JaxStep]) -> None:
        verify_ops(steps, trace, self.run)

    def compare_compiled(self, trace: Trace, records: Sequence[JaxPass]) -> None:
        differentiator = JaxDifferentiator(self._capture, self._transforms, Edits(), as_run=False)
        with self.reading():
            compare_compiled_calls(
                Comparison(self.run, self._capture, differentiator, trace, records), self._calls.compiled
            )

    def pull(self, step: JaxStep, slots: Sequence[int], arriving: Sequence[jax.Array | None]) -> list[jax.Array | None]:
        return op_of(step).pull([value.live for value in step.inputs], tuple(slots), list(arriving))

    def leave_device(self) -> None:
        """Let go of every large array, if any lay on a device. A toggle on a lean run runs the code again anyway."""
        if not (self.keeper.is_lean and self._capture.holds.has_met_device):
            return
        self.keeper.let_go_of_everything()
        self._capture.drop_arrays()
        for call in self._calls.compiled:
            call.arrays = ()
        for record, run in self._transforms.runs.items():
            record.names, run.names, run.residuals = {}, {}, {}
        raised = [*self.log.raised, *(each for record in self.log.passes for each in record.gradients.raised)]
        for error in (self.error, self._calls.tracing_error, *(each.error for each in raised)):
            for cause in causes_of(error):
                cause.__traceback__ = None  # whose frames hold the code's arrays
        if self._target is not None:
            self._target.leaves = []
        self.result = self._result.result = self._wrt = None
        self._leaves, self._namespaces = [], []

    def has_compiled_calls(self) -> bool:
        return bool(self._calls.compiled)

    def limits_of(self, toggles: Toggles, steps: Sequence[JaxStep], records: Sequence[JaxPass]) -> list[str]:
        arrays = (as_held(value.live) for step in steps for value in step.outputs if step.role is Role.INPUT)
        if any(isinstance(array, internals.ConcreteArray) and array.is_deleted() for array in arrays):
            raise WrongStateError("An array of this check has since been donated or deleted: run the check again.")
        reported_jacobians = set(self._transforms.jacobians).intersection(records)
        return [_OUT_OF_REACH] if self._transforms.left_to_jax > len(reported_jacobians) else []

    def rerecorder(self, edits: Edits) -> Callable[[Run], Recorder] | None:
        return lambda run: self._make_recorder(run, edits, self._first_values)

    @contextmanager
    def replaying(self) -> Iterator[None]:
        with self.reading(), internals.unrecorded():
            yield

    def toggled_failure(self, first: Trace, toggled: Trace) -> Failure | None:
        """Drop the code's exception if a pass raised it, since the toggled passes say whether it still would."""
        by_passes: list[BaseException] = [raised.error for each in self._records for raised in each.gradients.raised]
        by_passes += [error for run in self._transforms.runs.values() for error, _ in run.activity.refused]
        return self._failure(toggled, None if any(self.error is each for each in by_passes) else self.error)

    def close(self) -> None:
        self.leave_device()  # the trace's statistics may still be waiting for their details
        super().close()
        self._capture.close()
        self._calls.compiled.clear()
        self._calls.tracing_error = None
        self._transforms.runs.clear()
        self._state.first_values.clear()
        del self._namespaces, self._naming, self._result, self._wrt, self._leaves
        del self._first_values, self._differentiator

    def _read_wrt(self) -> Leaves | None:
        wrt = self.run.options.wrt
        naming = self._naming
        if wrt is not None and self._target is not None:
            paths = naming.named(self._target.originals)
            return [(path, leaf) for (path, _), (_, leaf) in zip(paths, self._target.leaves, strict=True)]
        return read_after_run(wrt, lambda given: naming.named(wrt_leaves(given)), self.error is None)

    def _failure(self, trace: Trace, error: BaseException | None) -> Failure | None:
        """Find the first of: what `jax.grad` would refuse, the exception of the run, and that of staging a call."""
        stacks = self.run.stacks
        if self._differentiator.refused:
            refusal, step = self._differentiator.refused[0]
            return advised(Failure(FailureKind.CODE, describe(refusal), None, step.stack, "", True), trace)
        failure = first_failure(error, self.log, trace, stacks, self.is_about_missing_gradients)
        if failure is None and (staging := self._calls.tracing_error) is not None:
            failure = Failure(FailureKind.CODE, describe(staging), None, stacks.of_traceback(staging.__traceback__))
        return failure and advised(failure, trace)


def _shown_steps(log: JaxLog, records: Sequence[JaxPass]) -> list[JaxStep]:
    """Pick the steps from each pass's sources to its loss. The making of models and data, and metrics, are left out."""
    sources = [holder.versions[0] for record in records if record.by_user for holder in record.sources]
    # NNX puts the sources back into the model. Their update is no branch of the loss, so it takes the originals.
    originals = {source: source.step.inputs[0] for source in sources}
    for step in log.steps:
        if step.tapes == {OWN_TAPE} and step.during is None:
            step.inputs = [originals.get(value, value) for value in step.inputs]
    for step in (source.step for source in originals):
        step.op, step.role, step.inputs, step.call = "Input", Role.INPUT, [], None
    steps = assemble.forward_steps(log, records)
    if not records:
        return steps
    weights = {holder.versions[0] for holder in log.holders if holder.weight is not None}
    if tapes := {record.tape for record in records if record.by_user}:
        wanted = {step for step in steps if not tapes.isdisjoint(step.tapes)}
    else:
        reached = descent(weights, steps)
        wanted = {step for step in steps if not reached.isdisjoint(step.inputs)}
    wanted.update(raised.step for raised in log.raised if raised.step is not None)
    ends = [*weights, *(value for step in wanted for value in step.inputs)]
    ends += (value for update in log.updates for value in update.values)
    ends += (root for record in records for root in record.roots)
    wanted.update(value.step for value in ancestry(ends))
    return [step for step in steps if step in wanted]
