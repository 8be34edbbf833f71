"""What a diagnosis says: findings, the parameters' states and the verdict."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import StrEnum, auto

from gradviz.trace.source import Source
from gradviz.trace.stats import Stats


class Kind(StrEnum):
    STOP_GRADIENT = auto()
    NON_DIFFERENTIABLE = auto()
    LEFT_GRAPH = auto()
    NOT_RECORDED = auto()
    UNUSED = auto()
    NOT_OPTIMIZED = auto()
    NO_GRADIENT_DEFINED = auto()
    ZERO_GRADIENT = auto()
    NONFINITE_FORWARD = auto()
    NONFINITE_BACKWARD = auto()
    FORWARD_ERROR = auto()
    BACKWARD_ERROR = auto()
    VANISHING = auto()
    EXPLODING = auto()
    ILL_CONDITIONED = auto()
    WRONG_GRADIENT = auto()
    MODE_MISMATCH = auto()
    STALE_GRADIENT = auto()
    STEP_SIZE = auto()
    LEAK = auto()
    BATCH_MIXING = auto()
    FUTURE_LEAK = auto()
    LOSS_INPUT = auto()
    BROADCAST = auto()
    OUT_OF_MEMORY = auto()
    CRASH = auto()


RAISING_KINDS = frozenset(
    {Kind.CRASH, Kind.OUT_OF_MEMORY, Kind.FORWARD_ERROR, Kind.BACKWARD_ERROR, Kind.NO_GRADIENT_DEFINED}
)
NONFINITE_KINDS = frozenset({Kind.NONFINITE_FORWARD, Kind.NONFINITE_BACKWARD})


class Severity(StrEnum):
    ERROR = auto()
    WARNING = auto()
    INFO = auto()


class State(StrEnum):
    FLOWING = auto()
    ZERO = auto()
    NONE = auto()
    NONFINITE = auto()
    UNKNOWN = auto()


def state_of(gradient: Stats | None) -> State:
    if gradient is None:
        return State.NONE
    if not gradient.is_finite:
        return State.NONFINITE
    return State.ZERO if gradient.is_zero and gradient.size else State.FLOWING


@dataclass(frozen=True, slots=True)
class Wording:
    """The text of a finding, as the advice hands it to a rule."""

    title: str
    message: str
    fix: str


@dataclass(frozen=True, slots=True)
class Finding:
    """One cause. In `message` and `fix`, code stands in backticks, or indented by four spaces after a blank line."""

    kind: Kind
    severity: Severity
    node: str | None
    source: Source | None
    parameters: tuple[str, ...]
    message: str
    fix: str
    patch: str | None = field(default=None, repr=False, compare=False)  # a unified diff, where the edit is certain
    _title: str = field(default="", repr=False)  # one short line: "stop_gradient cuts `torso` off from the loss"
    # Node indices, in execution order: from the affected parameters to the cut, or from the first NaN to the loss.
    _path: tuple[int, ...] = field(default=(), repr=False, compare=False)
    _pass: int | None = field(default=None, repr=False, compare=False)  # the backward pass that shows it best
    _repeats: tuple[int, ...] = field(default=(), repr=False, compare=False)  # other nodes with the same cause
    # Of a leak: the nodes whose stops, all together, end it. Empty if they would also cut a gradient that is meant.
    _stops: tuple[int, ...] = field(default=(), repr=False, compare=False)
    _library: Source | None = field(default=None, repr=False, compare=False)  # under a trainer, the line that ran


@dataclass(frozen=True, slots=True)
class Parameter:
    state: State
    norm: float | None
    shape: tuple[int, ...]
    dtype: str
    change: float | None = None  # |after - before| / |before| over the run's updates; None if none was measured


@dataclass(frozen=True, slots=True)
class Diagnosis:
    findings: tuple[Finding, ...]
    parameters: dict[str, Parameter]
    by_pass: tuple[dict[str, Parameter], ...]
    unchecked: tuple[str, ...]
    verdict: str  # one line: "4 of 8 parameters get no gradient"
    ok: bool
