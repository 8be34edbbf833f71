"""Running each jitted call, scan, cond and while loop once more as JAX staged it, for `compiled=True`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import jax
import numpy as np

from gradviz.backends.jax import internals
from gradviz.backends.jax.backward.passes import JaxDifferentiator
from gradviz.backends.jax.forward.calls import CompiledCall
from gradviz.backends.jax.forward.capture import Capture
from gradviz.backends.jax.forward.ops import Op, Slots
from gradviz.backends.jax.log_types import JaxGradients, JaxPass, JaxStep, JaxValue
from gradviz.backends.jax.measure import array_of, carries_gradient
from gradviz.backends.jax.vocabulary import FRAMEWORK
from gradviz.record.compiled import NOT_COMPILED, Outcome, has_half_precision, is_spoilt, judge
from gradviz.record.failures import describe
from gradviz.record.keeping.recall import Gone
from gradviz.record.log import Step
from gradviz.record.run import Run
from gradviz.trace.model import Disagreement, Trace
from gradviz.trace.roles import Role
from gradviz.trace.stats import Array, Stats, widened

_MOST_SUSPECTS = 8  # calls that are compiled one by one to find which disagrees, each at the cost of a whole pass


class Comparison(NamedTuple):
    """The op-by-op run that the compiled calls are held against."""

    run: Run
    capture: Capture
    passes: JaxDifferentiator
    trace: Trace
    records: Sequence[JaxPass]


def compare_compiled_calls(comparison: Comparison, calls: Sequence[CompiledCall]) -> None:
    trace = comparison.trace
    run = comparison.run
    if trace.failure is not None or any(backward.failures for backward in trace.passes):
        return  # op by op it raises already
    inside: dict[JaxPass, list[CompiledCall]] = {}
    for call in calls:
        steps = comparison.capture.log.steps[call.start : call.end]
        begun_inside = (record for record in comparison.records if record.by_user and record.tape not in call.tapes)
        own = [record for record in begun_inside if call.start < record.end <= call.end]
        is_shown = any(step.inputs and step.index >= 0 and not step.rule for step in steps)
        outer = next((r for r in comparison.records if is_shown and r.tape in call.tapes and not r.forward_mode), None)
        if not own and outer is None:
            continue  # no gradient depends on it
        if not run.options.compiled:
            run.note_unchecked(NOT_COMPILED.format(name=call.name))
        elif call.obstacle:
            run.note_unchecked(f"{call.name} {call.obstacle}, so it was not run again compiled.")
        elif own:
            if disagreement := _unless_gone(comparison, call, partial(_with_its_passes, comparison, call, own)):
                trace.disagreements.append(disagreement)
        elif outer is not None:
            inside.setdefault(outer, []).append(call)
    for record, members in inside.items():
        # All at once, since that is how the user runs them; one by one only to name the culprit.
        together = _unless_gone(comparison, members[0], partial(_inside_a_pass, comparison, record, members))
        if together and len(members) > 1:
            alone = (_inside_a_pass(comparison, record, [call]) for call in members[:_MOST_SUSPECTS])
            together = next(filter(None, alone), together)
        if together:
            trace.disagreements.append(together)


def _unless_gone(
    comparison: Comparison, call: CompiledCall, compare: Callable[[], Disagreement | None]
) -> Disagreement | None:
    """Make a comparison, or note that its arrays were let go."""
    try:
        return compare()
    except Gone:
        comparison.run.note_unchecked(f"{call.name} was not run again compiled, since its arrays were let go.")
        return None
    finally:
        comparison.capture.keeper.recall.forget()


class _Staged(Op):
    """A compiled call in place of its ops. It keeps the outputs that its differentiation computes anyway."""

    def __init__(self, call: CompiledCall) -> None:
        first = {v: slot for slot, v in enumerate(call.outputs) if v and call.start <= v.step.position < call.end}

        def run(*inputs: jax.Array) -> list[jax.Array]:
            outputs = call.op.run(*inputs)
            return [outputs[slot] for slot in first.values()]

        super().__init__(run)
        self.step: JaxStep = Step(
            call.name, Role.OTHER, call.inputs, call.stack, None, frozenset(), call.start, call.name
        )
        self.step.outputs = list(first)
        self.step.call = self
        self.results: dict[JaxValue, jax.Array] = {}

    def pull(
        self, inputs: Sequence[jax.Array], slots: Slots, cotangents: Sequence[jax.Array | None]
    ) -> list[jax.Array | None]:
        wanted = tuple(slot for slot, cotangent in enumerate(cotangents) if cotangent is not None)
        outputs, _, pullback = internals.linearized(self.restricted(inputs, slots, wanted), [inputs[s] for s in slots])
        self.results = dict(zip((self.step.outputs[slot] for slot in wanted), outputs, strict=True))
        return list(jax.block_until_ready(pullback([cotangents[slot] for slot in wanted])))


def _inside_a_pass(comparison: Comparison, record: JaxPass, calls: list[CompiledCall]) -> Disagreement | None:
    """Take a pass with these calls compiled, and compare it with the one that went op by op."""
    comparison.run.options.progress(f"Compiling {calls[0].name}…")
    staged = [_Staged(call) for call in calls]
    replaced = {position for call in calls for position in range(call.start, call.end)}
    steps = [step for step in comparison.passes.steps_of(record) if step.position not in replaced]
    steps = sorted([*steps, *(each.step for each in staged)], key=lambda step: step.position)
    seen = comparison.passes.differentiate(record, steps)[0].seen
    results = {value: array for each in staged for value, array in each.results.items()}
    comparison.capture.keeper.recall.bring_back(results)
    gradients = comparison.trace.passes[comparison.records.index(record)].gradients
    opened = Outcome(None, [_wide(value.live) for value in results], gradients)
    exception = describe(seen.raised[0].error) if seen.raised else None
    return _judged(comparison, calls, opened, Outcome(exception, list(map(_wide, results.values())), _by_name(seen)))


def _with_its_passes(comparison: Comparison, call: CompiledCall, records: list[JaxPass]) -> Disagreement | None:
    """Compare a call that takes its gradients inside, by what it returns: those, or the new weights."""
    run = comparison.run
    lineage = comparison.capture.lineage
    run.options.progress(f"Compiling {call.name}…")
    try:
        with run.journaled(FRAMEWORK, f"{call.name.strip('`')} (compiled)", call.stack):
            outputs = jax.block_until_ready(call.op.run(*call.arrays))
    except Exception as error:
        return _judged(comparison, [call], Outcome(), Outcome(describe(error)))
    if len(outputs) != len(call.outputs):  # JAX's pullback holds arrays, and the recording's stand-in none
        run.note_unchecked(f"{call.name} returns a pullback or the like, so its compiled form was not compared.")
        return None
    pairs = {v: x for v, x in zip(call.outputs, outputs, strict=True) if v is not None and carries_gradient(x)}
    meter = comparison.capture.meter
    measured = {value: meter.measure(array) for value, array in pairs.items()}
    ours = {name: stats for record in records for name, stats in _by_name(record.gradients).items()}
    theirs = dict(ours)
    for record in records:
        if record.forward_mode:
            continue
        for holder, value in zip(record.sources, record.results, strict=False):
            if holder.weight is not None and value in pairs and ours[holder.weight.name] is not None:
                theirs[holder.weight.name] = measured[value]
    norms = {value: (_norm(meter.of_value(value)), _norm(stats)) for value, stats in measured.items()}
    for value, (plain, fused) in norms.items():
        # Only finiteness: Adam turns the rounding noise in a gradient of zero into a full step.
        if lineage.is_updated(value) and np.isfinite(plain) != np.isfinite(fused):
            weights = (holder.weight for parameter in lineage.versions[value] for holder in parameter.holders)
            change = Stats.of(_wide(pairs[value]) - _wide(lineage.versions[value][0].first_array))
            theirs.update({weight.name: change for weight in weights if weight is not None})
    # What comes after an update, such as the next step's loss, is compared only if it is not finite.
    later = {value for value in pairs if value in lineage.from_gradients}
    compared = [norms[value] for value in later if is_spoilt(norms[value][1], beside=norms[value][0])]
    comparison.capture.keeper.recall.bring_back(earlier := [value for value in pairs if value not in later])
    compared += [(_wide(value.live), _wide(pairs[value])) for value in earlier]
    opened = Outcome(None, [plain for plain, _ in compared], ours)
    return _judged(comparison, [call], opened, Outcome(None, [fused for _, fused in compared], theirs))


def _judged(
    comparison: Comparison, calls: list[CompiledCall], opened: Outcome, compiled: Outcome
) -> Disagreement | None:
    steps = comparison.capture.log.steps
    nodes = tuple(step.index for call in calls for step in steps[call.start : call.end] if step.index >= 0)
    is_half = has_half_precision(comparison.trace, nodes)
    with np.errstate(all="ignore"):
        return judge(f"{calls[0].name}, compiled,", opened, compiled, nodes, calls[0].stack, True, is_half)


def _by_name(seen: JaxGradients) -> dict[str, Stats | None]:
    return {holder.weight.name: stats for holder, stats in seen.of_sources.items() if holder.weight is not None}


def _wide(array: jax.Array) -> Array:
    return widened(np.asarray(array_of(array)))


def _norm(stats: Stats | None) -> Array:
    """Give the norm as an array, which is NaN or Inf just where the elements would be."""
    return np.array(stats.norm if stats else 0.0)
