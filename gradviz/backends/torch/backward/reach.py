"""The steps that a gradient can reach under some toggles."""

from __future__ import annotations

from collections.abc import Iterable
from operator import attrgetter

from gradviz.backends.torch.log_types import InnerPass, TorchLog, TorchStep, TorchValue
from gradviz.backends.torch.measure import carries_gradient
from gradviz.record.edits import Edits
from gradviz.trace.roles import Role

Reach = dict[
    TorchStep, list[TorchValue]
]  # in the order of the log, each with the inputs to which it can pass a gradient
_CUTS = frozenset({Role.EXIT, Role.ASSIGN})


def reach_of(roots: Iterable[TorchValue], log: TorchLog, edits: Edits, since: int = 0) -> Reach:
    """Find the steps that a gradient from these roots can reach under the edits. It ends at those before `since`."""
    found: Reach = {}
    todo = list(roots)
    for value in todo:  # which grows meanwhile
        step, live = value.step, value.live
        if step not in found and (live.array is not None or carries_gradient(live.stored())):
            found[step] = followed = _followed(step, log, edits) if step.inputs and step.position >= since else []
            todo += followed
    return {step: found[step] for step in sorted(found, key=attrgetter("position"))}


def _followed(step: TorchStep, log: TorchLog, edits: Edits) -> list[TorchValue]:
    """List the values to which a step passes a gradient under the edits."""
    if edits.bridges and (ends := edits.bridge(step, log)) is not None:
        return [ends[0]]
    call, role = step.call, step.role
    if role is Role.STOP:
        return step.inputs if edits.releases(step) else []
    if edits.stops(step) or role in _CUTS or step.link is not None or not step.tapes:
        return []
    if call is None:
        if step.outputs[0].holder is not None:
            return []
    elif call.function is None:
        return []
    elif type(call.function) is InnerPass:
        return [*step.inputs, *call.function.roots]
    return [value for value in step.inputs if value.step.rule is not step] if role is Role.CUSTOM else step.inputs
