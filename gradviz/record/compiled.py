"""`compiled=True`: judging a compiled call against its op-by-op run."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from gradviz.trace.model import Comparison, Disagreement, Trace
from gradviz.trace.source import Stack
from gradviz.trace.stats import Array, Stats, norm_of

_TOLERANCE = 0.02  # relative: a compiler reorders sums, and an accelerator may multiply in lower precision
_HALF_TOLERANCE = 0.2  # for 16-bit floats, whose intermediate results a compiler keeps wider
_NEAR_ZERO = 0.01  # an output's norm below which only an absolute difference counts
_NOISE = 1e-3  # of the largest gradient: below this, rounding decides

NOT_COMPILED = "{name} was run op by op only: with compiled=False its compiled form is not checked."


@dataclass(slots=True)
class Outcome:
    """What one way of running the call gave."""

    exception: str | None = None
    outputs: Sequence[Array] = ()
    gradients: Mapping[str, Stats | None] = field(default_factory=dict)


def has_half_precision(trace: Trace, nodes: Sequence[int]) -> bool:
    outputs = (trace.tensors[tensor] for node in nodes for tensor in trace.nodes[node].outputs)
    return any(tensor.dtype.endswith("float16") for tensor in outputs)


def judge(
    name: str,
    opened: Outcome,
    compiled: Outcome,
    nodes: tuple[int, ...],
    stack: Stack,
    compare_values: bool,
    is_half: bool,
) -> Disagreement | None:
    """Compare the two outcomes of a call, and give the first difference that matters.

    `name` says how it was compiled.
    """

    def found(
        evidence: str, names: Sequence[str] = (), *, harmless: bool = False, nonfinite: bool = False
    ) -> Disagreement:
        return Disagreement(
            Comparison.COMPILED,
            evidence,
            nodes=nodes,
            stack=stack,
            parameters=tuple(names),
            harmless=harmless,
            exception=compiled.exception,
            op_by_op_exception=opened.exception,
            nonfinite=nonfinite,
            gradients={parameter: compiled.gradients[parameter] for parameter in names},
        )

    if compiled.exception is not None:
        return None if opened.exception else found(f"{name} raises, though it runs op by op.")
    if opened.exception is not None:
        names = [name for name, stats in compiled.gradients.items() if _is_bad(stats)]
        if names or any(np.isnan(output).any() for output in compiled.outputs):
            return found(f"{name} gives NaN or Inf, and op by op it raises.", names, nonfinite=True)
        return found(f"{name} runs, though op by op it raises.", harmless=True)
    both = {n: (stats, compiled.gradients[n]) for n, stats in opened.gradients.items() if n in compiled.gradients}
    if names := [n for n, (ours, theirs) in both.items() if _is_bad(theirs) and not _is_bad(ours)]:
        return found(f"{name} gives NaN or Inf gradients, which are finite op by op.", names, nonfinite=True)
    pairs = list(zip(opened.outputs, compiled.outputs, strict=False))
    if any(is_spoilt(theirs, beside=ours) for ours, theirs in pairs):
        return found(f"{name} returns NaN or Inf, and finite values op by op.", nonfinite=True)
    if names := [n for n, (ours, theirs) in both.items() if _is_bad(ours) and not _is_bad(theirs)]:
        return found(
            f"{name} has finite gradients, which are NaN or Inf op by op.", names, harmless=True, nonfinite=True
        )
    norms = {n: [stats.norm if stats else 0.0 for stats in pair] for n, pair in both.items() if not _is_bad(pair[0])}
    noise = _NOISE * max((max(pair) for pair in norms.values()), default=0.0)
    if names := [n for n, (ours, theirs) in norms.items() if theirs == 0 and ours > noise]:
        return found(f"{name} gives no gradient to parameters that get one op by op.", names)
    if not compare_values:
        return None
    tolerance = _HALF_TOLERANCE if is_half else _TOLERANCE
    for ours, theirs in pairs:
        if ours.shape != theirs.shape:
            return found(f"{name} returns shape {theirs.shape}, and op by op {ours.shape}.")
        if np.isfinite(ours).all() and norm_of(ours - theirs) > tolerance * (norm_of(ours) + _NEAR_ZERO):
            shown = [
                f"{array.item():.4g}" if array.size == 1 else f"norm {norm_of(array):.4g}" for array in (theirs, ours)
            ]
            return found(f"{name} returns {shown[0]}, and op by op {shown[1]}.")
    if names := [
        n for n, (ours, theirs) in norms.items() if abs(ours - theirs) > tolerance * max(ours, theirs) + noise
    ]:
        plain, fused = norms[names[0]]
        return found(f"{name} gives `{names[0]}` a gradient of norm {fused:.4g}, and op by op {plain:.4g}.", names)
    return None


def is_spoilt(output: Array, beside: Array) -> bool:
    """Say whether a result has NaN or Inf that the other lacks. An Inf in both may be a mask, and excuses no NaN."""
    if np.isfinite(beside).all():
        return not np.isfinite(output).all()
    return bool(np.isnan(output).any() and not np.isnan(beside).any())


def _is_bad(gradient: Stats | None) -> bool:
    return gradient is not None and not gradient.is_finite
