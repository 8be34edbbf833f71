"""What the checks of a loss's prediction and of its labels share: their result, and questions about values."""

from __future__ import annotations

import math
from dataclasses import dataclass

from gradviz.diagnose.results import Severity, Wording
from gradviz.trace.model import Node, Trace
from gradviz.trace.stats import Details

_ROUNDING = 0.01  # by which a probability may miss its range


@dataclass(frozen=True, slots=True)
class Misuse:
    """A wrong input of a loss, before it becomes a finding."""

    node: Node  # the op to change
    wording: Wording
    severity: Severity = Severity.WARNING


def finite_details(trace: Trace, tensor: int) -> Details | None:
    """The details of a tensor's values, if they are known and all finite."""
    value = trace.tensors[tensor].value
    return value.details if value is not None and value.is_finite and value.size else None


def is_within(details: Details, low: float, high: float) -> bool:
    return low - _ROUNDING <= (details.minimum or 0.0) and (details.maximum or 0.0) <= high + _ROUNDING


def width(details: Details) -> float:
    return (details.maximum or 0.0) - (details.minimum or 0.0)


def has_two_values(details: Details) -> bool:
    return len(details.histogram) > 1 and not any(details.histogram[1:-1])


def is_zeros_and_ones(details: Details) -> bool:
    ones = details.examined - details.zeros
    return is_within(details, 0, 1) and math.isclose((details.mean or 0.0) * details.examined, ones, rel_tol=1e-5)


def has_hard_labels(details: Details | None) -> bool:
    return details is not None and is_zeros_and_ones(details) and 0 < details.zeros < details.examined
