"""What to say about updates that make things worse."""

from __future__ import annotations

import math
from collections.abc import Sequence

from gradviz.diagnose.advice import words
from gradviz.diagnose.advice.bad_leaves import spoiling_update
from gradviz.diagnose.advice.words import number
from gradviz.diagnose.results import Wording
from gradviz.diagnose.training import TrainingStep
from gradviz.trace.model import Trace

_MOST_LOSSES = 5
_SAFE_SHARE = 0.02  # of the weights' norm, for one move


def diverges(trace: Trace, run: Sequence[TrainingStep], ends_in_nan: bool, raised: str | None) -> Wording:
    first, rate = run[0], run[0].update.rate
    message = words.join(
        f"The loss goes {_course(run)}.",
        f"The update{'' if rate is None else f', at a rate of {number(rate)},'} moves the weights by "
        f"{number(first.distance)}, where their norm is {number(first.norm)}.",
        "The NaN or Inf that follows is a result of this." if ends_in_nan else "",
        words.consequence(trace, raised),
    )
    factor = _factor(first)
    lower = (
        f"Divide the learning rate by {factor:.0e}" if factor > 1e4 else f"Divide the learning rate by {factor:,.0f}"
    )
    if rate is not None:
        lower = f"Lower the learning rate to {number(rate / factor)}"
    fix = f"{lower}. If the inputs or the targets are far from 1 in size, standardise them first."
    return Wording("The update makes the loss diverge", message, fix)


def _factor(step: TrainingStep) -> float:
    """A power of ten by which to shorten the move: to the bottom of the parabola that the slopes give, or nearer."""
    overshoot = 1 - step.slope_after / step.slope if step.slope < 0 < step.slope_after < math.inf else 0.0
    too_far = step.distance / (_SAFE_SHARE * step.norm) if step.norm and (not overshoot or step.cosine > -0.98) else 0.0
    return float(10 ** math.ceil(math.log10(min(max(overshoot, too_far, 10.0), 1e30))))


def _course(steps: Sequence[TrainingStep]) -> str:
    losses = [steps[0].loss, *(step.loss_after for step in steps if step.loss_after is not None)]
    return " → ".join(map(number, losses[:_MOST_LOSSES])) + (" → …" if len(losses) > _MOST_LOSSES else "")


def _goes_uphill(steps: Sequence[TrainingStep]) -> str:
    cosine = min(step.cosine for step in steps)
    return (
        f"Each of {len(steps)} updates moves the weights along the gradient, not against it "
        f"(cosine {cosine:.2f} or more). The loss goes {_course(steps)}."
    )


def climbs(trace: Trace, steps: Sequence[TrainingStep]) -> Wording:
    default = "Subtract the gradient: check the signs of the update and of the learning rate."
    return Wording("The update goes uphill", _goes_uphill(steps), words.phrase(trace, "descend", default))


def may_climb(steps: Sequence[TrainingStep]) -> Wording:
    fix = "Nothing to do if this value is meant to rise. Otherwise check the sign of the update."
    return Wording("The update goes uphill", _goes_uphill(steps), fix)


def passed_through(trace: Trace, names: Sequence[str]) -> Wording:
    message = (
        f"The other parameters descend, but {words.says(names, 'moves')} by exactly the gradient: "
        "uphill, and at a rate of 1. The optimizer hands that part of the gradient on as it came."
    )
    fix = words.phrase(trace, "hold fixed", "To hold it fixed, make its update zero.")
    return Wording(f"{words.says(names, 'moves')} uphill by the bare gradient", message, fix)


def spoils(trace: Trace, step: TrainingStep, names: Sequence[str]) -> Wording:
    rate = "" if step.update.rate is None else f" The learning rate is {number(step.update.rate)}."
    dtype = trace.weights[names[0]].dtype
    message = (
        f"The gradient is finite, with norm {number(step.gradient)}, and the {dtype} weights after it are not.{rate}"
    )
    fix = "Lower the learning rate, keep the weights in float32, and check that the optimizer's epsilon is above 0."
    cause, cure = spoiling_update(trace, step.update, dtype)
    if cause:
        message, fix = words.join(message, cause), cure
    return Wording(f"The update makes {words.group(names)[0]} NaN or Inf", message, fix)
