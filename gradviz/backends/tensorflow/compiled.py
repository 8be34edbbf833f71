"""TensorFlow's share of `compiled=True`: each tf.function once more, as written, with the state that it had."""

from __future__ import annotations

import math
import re
import traceback
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf

from gradviz.backends.tensorflow import internals
from gradviz.backends.tensorflow.backward.replay import Replayer, Substitute, source_of
from gradviz.backends.tensorflow.forward.capture import FRAMEWORK
from gradviz.backends.tensorflow.forward.functions import CompiledCall
from gradviz.backends.tensorflow.forward.hooks import Hooks
from gradviz.backends.tensorflow.graphs.interpreter import all_ops, stack_of
from gradviz.backends.tensorflow.holds import existing
from gradviz.backends.tensorflow.log_types import (
    TfHolder,
    TfPass,
    TfStep,
)
from gradviz.backends.tensorflow.measure import array_of, carries_gradient, gradient_stats
from gradviz.backends.tensorflow.vocabulary import draws_anew, kind_of
from gradviz.record.compiled import NOT_COMPILED, Outcome, has_half_precision, judge
from gradviz.record.cpython.free_memory import return_free_memory
from gradviz.record.edits import Edits
from gradviz.record.ending import causes_of
from gradviz.record.failures import describe
from gradviz.record.keeping.recall import Gone
from gradviz.record.log import ancestry
from gradviz.record.run import Run
from gradviz.trace.model import Comparison, Disagreement, Trace
from gradviz.trace.roles import Role
from gradviz.trace.source import Stack
from gradviz.trace.stats import Array, Stats

_OP_IN_MESSAGE = re.compile(r"op type: (\w+)|[Nn]o registered '(\w+)' OpKernel|registry has no entry for: (\w+)")
_NODE_IN_MESSAGE = re.compile(r"\{\{node ([^}]+)\}\}|Detected at node '?([^' ]+)")
_STALE = "Its trace is out of date: a new one does as the op-by-op run does."
_TRACE_AGAIN = (
    "Trace it again: call `model.compile(...)` after a change to `trainable`, or define the `tf.function` again. "
    "Pass a number that changes as a tensor, or keep it in a `tf.Variable`."
)
_OTHER_DRAWS = "It draws other random numbers when it is compiled, so the cause is either a draw or the compiler."
_DRAW_OR_COMPILER = (
    "Check it again without its random ops, such as dropout. If the NaN or Inf stays, that report has its cause. "
    "If it goes, keep the draws inside the domain of the ops that take them."
)
_FREEZE_BETWEEN = (
    "Change `trainable` between two calls of `fit`, not in a callback, and call `model.compile(...)` with a new "
    "optimizer before the second. In a loop of your own, define the `tf.function` again."
)


def compare_compiled_calls(hooks: Hooks, records: Sequence[TfPass], trace: Trace, run: Run) -> None:
    for call in list(hooks.functions.calls.values()):
        steps = hooks.capture.log.steps[call.start : call.end]
        outer = next((record for record in records if _differentiates(record, call)), None)
        if outer is None and not call.passes and call.error is None:
            continue  # no gradient depends on it
        if not run.options.compiled:
            run.note_unchecked(NOT_COMPILED.format(name=call.name))
        elif call.still_trained:
            trace.disagreements.append(_still_trains(call))
        elif call.is_replaced:
            run.note_unchecked(f"{call.name} from before the last `compile` was run op by op only.")
        elif call.writes_files:
            run.note_unchecked(f"{call.name} writes files, so it was not run again compiled.")
        elif any(kind_of(step.op).gives_batch for step in steps):
            run.note_unchecked(f"{call.name} takes its batch from an iterator, so it could not be run again compiled.")
        else:
            run.options.progress(f"Compiling {call.name}…")
            with run.journaled(FRAMEWORK, "PartitionedCall", call.stack), call.flags.as_then():
                found = _Comparison(hooks, call, steps, trace).run(outer)
            _make_room(hooks)
            if found is not None:
                trace.disagreements.append(found)


def _make_room(hooks: Hooks) -> None:
    """Return a lean run's free memory, since a graph's threads and the thread of eager ops do not share theirs."""
    if hooks.capture.keeper.is_lean:
        return_free_memory()


def _still_trains(call: CompiledCall) -> Disagreement:
    names = tuple(holder.weight.name for holder in call.still_trained if holder.weight is not None)
    evidence = f"{call.name} goes on training weights that were frozen after its first call: its trace still has them."
    return Disagreement(Comparison.COMPILED, evidence, stack=call.stack, parameters=names, advice=_FREEZE_BETWEEN)


def _differentiates(record: TfPass, call: CompiledCall) -> bool:
    """Say whether the pass began after the call and goes through it."""
    steps = (value.step for value in ancestry(record.roots))
    inside = (step for step in steps if call.start <= step.position < call.end and record.tape in step.tapes)
    return record.end >= call.end and record not in call.passes and not record.forward_mode and any(inside)


class _Comparison:
    def __init__(self, hooks: Hooks, call: CompiledCall, steps: list[TfStep], trace: Trace) -> None:
        self._hooks = hooks
        self._call = call
        self._steps = steps
        self._trace = trace
        self._is_random = any(step.role is Role.RANDOM or kind_of(step.op).has_seed for step in steps)
        # Prefer the user's own trace, which is what they run. But do not make it for them, or move its random streams.
        is_ready = call.function.experimental_get_tracing_count() and not any(kind_of(s.op).has_seed for s in steps)
        is_ready = is_ready and not hooks.numerics.were_on  # their checks are part of that trace
        self._function = call.function if is_ready else internals.clone_function(call.function)

    def run(self, outer: TfPass | None) -> Disagreement | None:
        """Compare the two ways to run the call. If they differ only with the user's own trace, say that it is stale."""
        found = self._compare(outer)
        if found is None:
            return None
        if self._function is self._call.function:
            self._function = internals.clone_function(self._call.function)
            if self._compare(outer) is None:
                return replace(found, evidence=f"{found.evidence} {_STALE}", advice=_TRACE_AGAIN)
        is_xla = internals.uses_xla(self._call.function)
        if found.exception is not None or not any(draws_anew(step.op, is_xla) for step in self._steps):
            return found
        if found.nonfinite and not found.harmless:  # the NaN is real, whichever of the two has made it
            return replace(found, evidence=f"{found.evidence} {_OTHER_DRAWS}", advice=_DRAW_OR_COMPILER)
        self._hooks.capture.run.note_unchecked(
            f"{self._call.name} draws other random numbers when it is compiled, so its results were not judged."
        )
        return None

    def _compare(self, outer: TfPass | None) -> Disagreement | None:
        call = self._call
        opened = Outcome(describe(call.error) if call.error else None)
        failures = (f for p in self._trace.passes for f in p.failures if f.node is not None)
        inside = {step.index for step in self._steps}
        if any(failure.node in inside for failure in failures):
            return None  # op by op its derivative raises already
        compiled = Outcome()
        error = None
        self._hooks.capture.variables.go_back_to(call.before)
        _make_room(self._hooks)
        call.randomness.restore()
        try:
            if outer is None or call.error is not None:
                self._run_alone(opened, compiled)
            else:
                self._run_under_tape(outer, opened, compiled)
        except Gone:
            self._hooks.capture.run.note_unchecked(
                f"{call.name} was not compared with its compiled form, since the tensors around it were let go."
            )
            return None
        except Exception as raised:
            # AutoGraph wraps an exception in a listing of the stack.
            cause = getattr(getattr(raised, "ag_error_metadata", None), "cause_message", None)
            compiled.exception = cause or describe(raised)
            error = raised
        how = "compiled with XLA" if internals.uses_xla(call.function) else "compiled"
        nodes = tuple(step.index for step in self._steps if step.index >= 0)
        is_half = has_half_precision(self._trace, nodes)
        found = judge(f"{call.name}, {how},", opened, compiled, nodes, call.stack, not self._is_random, is_half)
        return found if found is None or error is None else self._located(found, error)

    def _run_alone(self, opened: Outcome, compiled: Outcome) -> None:
        """Run a call that takes its own gradients. They show in what it returns, or in what it does to the weights."""
        call = self._call
        result = self._function(*call.args, **call.kwargs)
        opened.outputs, compiled.outputs = _paired_arrays(call.result, result)
        pairs = zip(tf.nest.flatten(call.result), tf.nest.flatten(result), strict=False)
        returned = {id(ours): theirs for ours, theirs in pairs}
        ours: dict[str, Stats | None] = {}
        theirs: dict[str, Stats | None] = {}
        for record in call.passes:
            for holder, value in zip(record.sources, record.results or [None] * len(record.sources), strict=False):
                stats = record.gradients.of_sources.get(holder)
                if holder.weight is None or stats is None:
                    continue
                ours[holder.weight.name] = stats
                tensor = None if value is None else existing(value.live)
                if tensor is not None and id(tensor) in returned:
                    theirs[holder.weight.name] = gradient_stats(returned[id(tensor)])
                    if record.projected:  # the call returns the whole Jacobian
                        ours[holder.weight.name] = gradient_stats(tensor) or stats
                elif record.applied and holder.is_variable:
                    theirs[holder.weight.name] = self._gradient_by_its_effect(holder, stats)
        opened.gradients, compiled.gradients = ours, theirs

    def _gradient_by_its_effect(self, holder: TfHolder, opened: Stats) -> Stats | None:
        """Infer the compiled gradient from the variable: whether it moved, and whether it stayed finite."""
        ours = self._call.moves.get(holder)
        if ours is None or (opened.is_finite and not math.isfinite(ours)):  # then the update itself is at fault
            return opened
        (theirs,) = self._call.moves_of([holder], self._hooks.capture.variables).values()
        if math.isfinite(ours) != math.isfinite(theirs):
            return Stats(opened.shape, theirs)
        return None if ours and not theirs else opened

    def _run_under_tape(self, record: TfPass, opened: Outcome, compiled: Outcome) -> None:
        """Take the pass again, with the compiled call in place of its ops."""
        hooks, call = self._hooks, self._call
        log = hooks.capture.log
        consumed = dict.fromkeys(value for step in self._steps for value in step.inputs)
        outside = [v for v in consumed if v.step.position < call.start or (v.holder and not v.step.inputs)]
        tensors = hooks.capture.tensors_of(
            [v for v in outside if carries_gradient(v.live) and not (v.holder and v.holder.is_variable)]
        )
        variables = [holder.live for holder in log.holders if holder.is_variable and holder.weight is not None]
        with tf.GradientTape(persistent=True) as tape:
            tape.watch([*tensors, *variables])
            result = self._function(*call.args, **call.kwargs)
        opened.outputs, compiled.outputs = _paired_arrays(call.result, result)
        made = {id(existing(value.live)) for step in self._steps if step.inputs for value in step.outputs}
        flat = zip(*(tf.nest.flatten(r, expand_composites=True) for r in (call.result, result)), strict=False)
        pairs = {
            id(ours): (ours, theirs)
            for ours, theirs in flat
            if ours is not None and id(ours) in made and carries_gradient(ours)
        }
        if not pairs or record.gradients.raised:
            return
        outputs = [ours for ours, _ in pairs.values()]
        compiled_outputs = [theirs for _, theirs in pairs.values()]
        substitute = Substitute(
            call.start,
            call.end,
            [*tensors, *(variable.handle for variable in variables)],
            outputs,
            lambda *arriving: tape.gradient(compiled_outputs, [*tensors, *variables], list(arriving)),
        )
        holders = [holder for holder in record.sources if holder.weight is not None]
        sources = [source_of(holder) for holder in holders]
        watch = [] if record.by_user else [holder.live for holder in holders if not holder.is_variable]
        replayer = Replayer(hooks.capture, hooks.tapes.records, hooks.observer, Edits())
        gradients = replayer.gradients(record, sources, watch, substitute)
        names = [holder.weight.name for holder in holders if holder.weight is not None]
        compiled.gradients = {
            n: None if g is None else gradient_stats(g) for n, g in zip(names, gradients, strict=True)
        }
        opened.gradients = next(
            p.gradients for p in self._trace.passes if p.roots == tuple(r.index for r in record.roots)
        )

    def _located(self, found: Disagreement, error: Exception) -> Disagreement:
        """Narrow an exception down to the op that its message names, or to the line at which tracing stopped."""
        capture, message = self._hooks.capture, str(error)
        types = {name for match in _OP_IN_MESSAGE.findall(message) for name in match if name}
        names = {name for match in _NODE_IN_MESSAGE.findall(message) for name in match if name}
        if types or names:
            for op in (*_ops_in_traceback(error), *self._traced_ops()):
                if (op.type in types if types else op.name in names) and (stack := stack_of(op, capture)):
                    return self._at(found, stack, op.type, is_nested=op.graph.outer_graph.building_function)
        frames = getattr(getattr(error, "ag_error_metadata", None), "translated_stack", ())
        stack = capture.run.stacks.of_lines((f.filename, f.lineno, f.function_name) for f in reversed(frames))
        if stack.source is None:
            stack = capture.run.stacks.of_traceback(error.__traceback__)
        return self._at(found, stack, None) if stack.source is not None else found

    def _at(self, found: Disagreement, stack: Stack, op: str | None, is_nested: bool = False) -> Disagreement:
        """Point the disagreement at this op on the stack's line. Without an op, at a value that leaves TensorFlow."""
        there = [step for step in self._steps if step.index >= 0 and _line_of(step.stack) == _line_of(stack)]
        chosen = [step for step in there if (step.op == op if op else step.role is Role.EXIT)]
        evidence = found.evidence
        if op is not None:
            where = ", in a branch that this batch did not take" if is_nested and not there else ""
            evidence += f" The op is `{op}`{where}."
        return replace(
            found,
            nodes=tuple(s.index for s in chosen[:1]),
            stack=chosen[0].stack if chosen else stack,
            evidence=evidence,
        )

    def _traced_ops(self) -> list[Any]:
        try:
            return list(all_ops(self._function.get_concrete_function(*self._call.args, **self._call.kwargs).graph))
        except Exception:  # it is the tracing that fails
            return []


def _line_of(stack: Stack) -> tuple[str, int] | None:
    source = stack.source
    return None if source is None else (source.file, source.line)


def _ops_in_traceback(error: Exception) -> list[Any]:
    """List the ops that the raising frames hold, innermost first. A failed trace leaves no graph to search."""
    frames = (frame for cause in causes_of(error) for frame, _ in traceback.walk_tb(cause.__traceback__))
    return [op for frame in frames if isinstance(op := frame.f_locals.get("op"), tf.Operation)][::-1]


def _paired_arrays(opened: Any, compiled: Any) -> tuple[list[Array], list[Array]]:
    """Pair the float results. Where one side has a dense gradient, the other may have None or slices."""
    ours, theirs = [], []
    for pair in zip(tf.nest.flatten(opened), tf.nest.flatten(compiled), strict=False):
        dense = next((t for t in pair if type(t) is internals.EagerTensor and t.dtype.is_floating), None)
        if dense is not None:
            first, second = (_as_array(leaf, internals.shape_of(dense)) for leaf in pair)
            if first is not None and second is not None:
                ours.append(first)
                theirs.append(second)
    return ours, theirs


def _as_array(leaf: Any, shape: tuple[int, ...]) -> Array | None:
    if leaf is None:
        return np.zeros(shape)
    tensor = tf.convert_to_tensor(leaf) if isinstance(leaf, tf.IndexedSlices) else leaf
    is_float = type(tensor) is internals.EagerTensor and tensor.dtype.is_floating
    return np.asarray(array_of(tensor)).astype(np.float64) if is_float else None
