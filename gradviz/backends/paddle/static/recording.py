"""From the runs of static programs to a trace, and reruns under toggles."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from gradviz.backends import assemble
from gradviz.backends.edits import Edits
from gradviz.backends.failures import at_line, failure_of_passes
from gradviz.backends.log import Gradients, Holder, Log, PassRecord, Raised, UpdateRecord
from gradviz.backends.names import Leaves, unique_name
from gradviz.backends.outcome import first_failure
from gradviz.backends.paddle import errors, internals
from gradviz.backends.paddle.elements import FRAMEWORK, MEASURES, TAPE, note_call_facts, size_of
from gradviz.backends.paddle.state import streams
from gradviz.backends.paddle.static.copies import values_of
from gradviz.backends.paddle.static.feeds import execution_of, is_symbolic, program_of
from gradviz.backends.paddle.static.passes import StaticPass
from gradviz.backends.paddle.static.program import LEAF_OPS, Objective, Op, Program
from gradviz.backends.paddle.static.runs import Execution, Runs
from gradviz.backends.paddle.static.steps import Steps, shown_ops
from gradviz.backends.paddle.vocabulary import SPELLING
from gradviz.backends.passes import projection
from gradviz.backends.run import exclusive
from gradviz.errors import WrongTypeError, WrongValueError
from gradviz.trace.model import Failure, FailureKind, Toggles, Trace, Weight

if TYPE_CHECKING:
    from gradviz.backends.run import Run

_STATISTIC = re.compile(r"batch_norm.*\.w_[12]$")
_NOT_COPIED = "gradviz's copy of the program could not be run to its end, so only the structure was checked."
_NOT_VERIFIED = "verify=True does not cover static programs: their derivatives were not compared."


class StaticRecording:
    def __init__(self, run: Run, runs: Runs, result: object, error: BaseException | None, wrt: Leaves | None) -> None:
        self._run = run
        self._log = Log(run.stacks)
        self._wrt = wrt
        self._holders: dict[object, Holder] = {}  # by a variable's name, or by a value's hash
        self._weights: dict[str, Weight] = {}
        self._passes: list[StaticPass] = []
        self.trace = trace = Trace(FRAMEWORK, unchecked=run.unchecked, spelling=SPELLING, cut_off=run.cut_off)
        if not all(is_symbolic(leaf) for _, leaf, _ in wrt or ()):
            raise WrongTypeError("wrt holds a tensor of dynamic mode: for a static program, pass its own parameters.")
        with internals.static_mode():
            for execution, loss in self._chosen(runs, result):
                program = Program(execution.program)
                own = [] if loss is None else [Objective(ref) for ref in [program.ref(loss)] if ref is not None]
                held = [each for each in program.objectives() if not own or each.loss == own[0].loss]
                for objective in held or own:
                    self._add(program, execution, objective, is_users=loss is None)
        if not self._weights and error is None and not self._log.raised:
            raise WrongValueError(
                "The program has no trainable parameter: name the values to differentiate by in `wrt`."
            )
        self._steps = self._log.steps
        assemble.add_nodes(trace, self._steps, MEASURES)
        note_call_facts(self._steps, trace.nodes)
        assemble.name_parameters(trace, self._log.holders)
        trace.updates = assemble.updates_of(self._log)
        self._add_passes(trace, Edits())
        trace.failure = self._first_failure(error)
        if run.options.verify:
            run.note_unchecked(_NOT_VERIFIED)

    def rerun(self, toggles: Toggles) -> Trace:
        trace = replace(self.trace, passes=[], toggles=toggles, unchecked=list(self.trace.unchecked))
        restore_streams = streams(None)
        try:
            with exclusive():
                self._add_passes(trace, Edits.of(toggles, self.trace))
        finally:
            restore_streams()
        if trace.failure is None or failure_of_passes(self.trace):
            trace.failure = failure_of_passes(trace)
        if len(self._passes) > 1:
            trace.unchecked.append(
                "Each step was toggled at its recorded weights, so later steps' effects are not seen."
            )
        return trace

    def close(self) -> None:
        self._log.free()
        self._passes = []

    def _chosen(self, runs: Runs, result: object) -> list[tuple[Execution, Any]]:
        """The runs that trained. Without one, a loss that was returned, differentiated or fetched."""
        trained = [execution for execution in runs.executions if execution.trains]
        if trained and runs.failed_loss is None:
            return [(execution, None) for execution in trained]
        fetched = (value for execution in reversed(runs.executions) for value in execution.fetched[:1])
        loss = next(filter(is_symbolic, (runs.failed_loss, result, *runs.differentiated[-1:], *fetched)), None)
        if loss is None:
            raise WrongValueError("The program takes no gradient: call `minimize`, or check its loss with `inputs=`.")
        execution, has_values = execution_of(loss, runs.executions, self._run)
        self.trace.has_values = has_values
        return [(execution, loss)]

    def _add(self, program: Program, execution: Execution, objective: Objective, is_users: bool) -> None:
        log, needed = self._log, program.behind([objective.loss])
        ops = shown_ops(program, needed, objective.loss)
        running = [op for op in ops if op.position in needed]
        used = {objective.loss, *(ref for op in running for ref, _ in op.inputs)}
        arrays, failed = values_of(program, execution, running, used)
        if failed is not None and (not self.trace.has_values or (execution.has_ended and is_users)):
            failed, self.trace.has_values = None, False
            self._run.note_unchecked(_NOT_COPIED)
        steps = Steps(log, self._run.stacks, program, arrays)
        steps.add([op for op in ops if failed is None or op.position <= failed[0].position])
        self._hold(steps, ops)
        if failed is not None:
            kind, hint = errors.classify_forward(failed[1])
            log.raised.append(Raised(kind, errors.brief(failed[1]), steps.of_op[failed[0].position], hint))
            return
        for op in (op for op in running if op.raw.num_regions()):
            place = at_line(steps.of_op[op.position].stack)
            self._run.note_unchecked(f"The ops inside `{op.name}`{place} were not looked at one by one.")
        root = steps.current[objective.loss]
        if not root.live.is_float and not root.step.inputs:
            raise WrongValueError("The loss is an input of its program, and no float: pass the value that it computes.")
        updated = [
            h for op in objective.updates if (h := self._holders.get(program.name_of(program.ops[op.operands[0][0]])))
        ]
        stack = self._run.stacks.of_lines(objective.seed.frames) if objective.seed else root.step.stack
        record = PassRecord(
            [root], self._sources(steps, objective, updated), stack, TAPE, len(log.steps), by_user=is_users
        )
        if size_of(root) != 1 and objective.seed is None:
            record.projected, record.seeds = True, [projection(root.live.shape)]
        if objective.updates:
            log.updates.append(UpdateRecord(updated, stack, []))
        log.passes.append(record)
        self._passes.append(StaticPass(record, execution, steps, running, objective.loss))

    def _sources(self, steps: Steps, objective: Objective, updated: list[Holder]) -> list[Holder]:
        """`minimize` leaves no trace of a parameter that got no gradient, so the ones that must flow are inferred."""
        present = dict.fromkeys(value.holder for value in steps.values.values() if value.holder is not None)
        wanted = [holder for holder in present if holder.needs_gradient]
        if not objective.updates:
            return wanted
        # One that the loss can reach and that has no update was left out on purpose, as a GAN's other network is.
        reached, program = {objective.loss}, steps.program
        for op in reversed(program.ops):
            if not reached.isdisjoint(op.outputs):
                reached.update(ref for ref, _ in op.inputs if not program.value(ref).stop_gradient)
        left_out = {steps.values[ref].holder for ref in reached if ref in steps.values}.difference(updated)
        if not any(holder is not None and holder.is_variable and holder.weight for holder in left_out):
            return wanted
        for holder in left_out:
            if holder is not None and holder.weight is not None:
                holder.weight.network = "the parameters left out of minimize"
        return updated

    def _hold(self, steps: Steps, ops: list[Op]) -> None:
        program = steps.program
        for _, leaf, _ in self._wrt or ():
            if not program.holds(leaf):
                program_of(leaf)
        named = {_key(leaf): (name, by_itself) for name, leaf, by_itself in self._wrt or ()}
        has_parameters = any(op.name == "parameter" for op in ops)
        for ref, value in steps.values.items():
            raw, op = program.value(ref), program.ops[ref[0]]
            key, is_parameter = _key(raw), op.name == "parameter"
            if self._wrt is not None:
                counts = key in named
            elif is_parameter:
                counts = not (raw.stop_gradient and _STATISTIC.search(str(key)))
            else:
                counts = op.name == "data" and not raw.stop_gradient and not has_parameters
            if not counts:
                continue
            if key not in self._holders:
                given, by_itself = named.get(key, (None, False))
                name = unique_name(given or (key if isinstance(key, str) else op.name), self._weights, {})
                is_trainable = not (is_parameter and raw.stop_gradient)
                is_named = key in named and (by_itself or is_trainable)
                weight = Weight(name, value.live.shape, value.live.dtype, is_trainable, is_named, is_parameter)
                self._weights[name], self._holders[key] = weight, Holder(None, is_parameter, weight=weight)
                self._log.holders.append(self._holders[key])
            value.holder = self._holders[key]
            value.holder.versions.append(value)
        if not self._log.raised and (absent := [key for key in named if key not in self._holders]):
            everything = {_key(program.value(ref)) for op in program.ops for ref in op.outputs}
            if strangers := [key for key in absent if key not in everything]:
                raise WrongValueError(f"wrt holds {strangers[0]!r}, which is not in the loss's program.")

    def _add_passes(self, trace: Trace, edits: Edits) -> None:
        for each in self._passes:
            record, seen = each.record, each.differentiate(self._log, edits)
            is_excused = not trace.has_values or (each.execution.has_ended and record.by_user)
            if is_excused and any(raised.kind is FailureKind.BACKWARD for raised in seen.raised):
                seen = Gradients(undecided=[record.roots[0].step])
                trace.unchecked += [] if _NOT_COPIED in trace.unchecked else [_NOT_COPIED]
            seen.of_sources = dict.fromkeys(record.sources) | seen.of_sources
            seen.raised = [replace(raised, error=errors.brief(raised.error)) for raised in seen.raised]
            leaves = (holder for holder in record.sources if not holder.versions[0].step.inputs)
            unwatched = [holder for holder in leaves if not holder.versions[0].live.requires_grad]
            backward = assemble.backward_pass(self._log, record, seen, unwatched, self._steps, MEASURES)
            backward.unknown |= set(backward.requested if seen.undecided else ())
            trace.passes.append(backward)

    def _first_failure(self, error: BaseException | None) -> Failure | None:
        """The copy raises what the program did, and knows where."""
        found = [*map(assemble.failure_of, self._log.raised), *(f for p in self.trace.passes for f in p.failures)]
        if found or error is None:
            return next(iter(found), None)
        failure = first_failure(error, self._log, self.trace, self._run.stacks, errors.is_about_missing_gradients)
        return failure and errors.without_noise(failure)


def _key(value: Any) -> object:
    """A variable is the same in every program that names it."""
    is_leaf = value.get_defining_op().name().partition(".")[2] in LEAF_OPS
    return str(value.name) if is_leaf else int(value.hash())
