"""Taking one pass: op by op, and then held against what PyTensor makes of the whole graph."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field

from pytensor.graph.basic import Variable

from gradviz.backends.edits import Edits
from gradviz.backends.log import Gradients, Holder, Value, ancestry
from gradviz.backends.protocol import Options
from gradviz.backends.pytensor import refusals
from gradviz.backends.pytensor.measure import is_finite, stats_of
from gradviz.backends.pytensor.rewrites import Rewritten
from gradviz.backends.pytensor.sweeps import Sweep, is_lost
from gradviz.backends.pytensor.symbolic import Pass, Symbolic
from gradviz.trace.model import Disagreement
from gradviz.trace.stats import Stats

_IN_A_LOOP = "A toggle inside an inner graph cannot be compiled, so a NaN here may be one that rewrites remove."


@dataclass(slots=True)
class Result:
    seen: Gradients
    unknown: list[Holder] = field(default_factory=list)
    disagreements: list[Disagreement] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)


def differentiate(taken: Pass, holders: Iterable[Holder], edits: Edits, options: Options) -> Result:
    evaluation, record = taken.evaluation, taken.record
    values = {holder: evaluation.value_of(holder.live) for holder in holders}
    sources = {holder: values[holder] for holder in record.sources}
    others = {value for holder, value in values.items() if value is not None and holder not in sources}
    asked = {holder: value for holder, value in sources.items() if value is not None}
    sweep = Sweep(evaluation, record, edits, others).run(set(asked.values()))
    symbolic, result = Symbolic(taken, edits), Result(sweep.seen)
    gradients, refusal = _whole_gradient(taken, symbolic, sweep)
    raw = [*(root.live.data for root in record.roots), *sweep.arrays.values()]
    is_suspect = not all(map(is_finite, raw)) or any(is_lost(stats_of(each)) for each in sweep.arrays.values())
    is_wanted = options.compiled and evaluation.has_values and (is_suspect or not (taken.is_repeat or edits.toggles))
    compiled: dict[Holder, Stats | None] = {}
    if is_wanted and gradients is not None:
        options.progress("Comparing with the rewritten graph…")
        rewritten = Rewritten(taken, symbolic, asked)
        sweep = rewritten.compare(sweep, gradients)
        result, compiled = Result(sweep.seen, [], rewritten.disagreements, rewritten.unchecked), rewritten.gradients
    elif is_wanted and not symbolic.is_faithful and not all(map(is_finite, raw)):
        result.unchecked.append(_IN_A_LOOP)
    elif not options.compiled and evaluation.has_values and not all(map(is_finite, raw)):
        result.unchecked.append("With `compiled=False`, a NaN here may be one that PyTensor's rewrites remove.")
    seen = result.seen
    seen.of_sources = {
        h: seen.arrived.get(v) if v in sweep.arrays else None for h, v in values.items() if v is not None
    }
    for holder, gradient in zip(asked, gradients or (), strict=False):
        ours = seen.of_sources[holder]
        if ours is None or ours.is_zero:  # a Scan does not always tell zeros from nothing as its ops do
            seen.of_sources[holder] = None if gradient is None else ours or Stats(asked[holder].live.shape, 0.0)
    _settle(taken, sweep, _expected(taken, edits, refusal), result, compiled, values)
    return result


def _whole_gradient(
    taken: Pass, symbolic: Symbolic, sweep: Sweep
) -> tuple[list[Variable | None] | None, BaseException | None]:
    if not symbolic.is_faithful:
        return None, sweep.refused[0].error if sweep.refused else None
    try:
        return symbolic.gradients([holder.live for holder in taken.record.sources]), None
    except Exception as error:
        return None, error


def _expected(taken: Pass, edits: Edits, refusal: BaseException | None) -> BaseException | None:
    """What building the derivative raises. The user's own call has shown it, unless toggles have changed the graph."""
    derivative = taken.derivative
    if derivative.asks_forward_rules:
        return None if derivative.lacks_input else derivative.error
    has_shown = derivative.by_user and not edits.toggles and not derivative.lacks_input
    return derivative.error if has_shown else refusal


def _settle(
    taken: Pass,
    sweep: Sweep,
    error: BaseException | None,
    result: Result,
    compiled: dict[Holder, Stats | None],
    values: dict[Holder, Value | None],
) -> None:
    """A rule that is missing counts only if PyTensor needs it. Else what lies behind it was not seen op by op."""
    seen = result.seen
    if error is not None:
        seen.raised[:0] = refusals.blamed(taken, error, sweep.refused)
    blamed = {raised.step for raised in seen.raised}
    unseen = [raised.step for raised in sweep.refused if raised.step is not None and raised.step not in blamed]
    behind = set(ancestry(value for step in unseen for value in step.inputs))
    for holder in (holder for holder, value in values.items() if value in behind):
        if holder in compiled:
            seen.of_sources[holder] = compiled[holder]
        else:
            result.unknown.append(holder)
    if unseen and error is None:
        result.unchecked.append(f"The gradient could not be followed op by op through `{unseen[0].op}`.")
