"""What passes between the watcher and a backend's `Guard` at each step."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NoReturn, Protocol

from gradviz.record.request import Target
from gradviz.record.source.frames import Stacks
from gradviz.trace.source import short_place


@dataclass(slots=True)
class StepCall:
    """The call that makes a training step, or would repeat it."""

    function: Callable[..., Any]
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    names: Callable[[], dict[str, object]] = dict  # those that the step can see
    go_back: Callable[[], object] = lambda: None  # puts back what no guard knows of, such as a loop's variables
    target: Target | None = None  # what a replay checks, if not this call. It is stopped after the step's updates.
    adapt: Callable[[Target], Target] = lambda target: target  # adds to a replay's target what it needs to start alike
    batch: object = None  # what a loop's header has fetched for the step, which may edit it in place
    let_go: Callable[[], object] = lambda: None  # frees what only a replay would need
    has_bad_loss: Callable[[], bool] = lambda: False  # asked of a step that took no pass

    def become(self, other: StepCall) -> None:
        """Repeat the step by another call, since it has turned out to be part of a loop."""
        self.function, self.names, self.go_back = other.function, other.names, other.go_back
        self.target, self.adapt = other.target, other.adapt


class StepListener(Protocol):
    """Hears of a step's events while the user's frames are on the stack, to find the training loop among them."""

    def note_pass(self) -> None: ...

    def note_update(self) -> None: ...

    def note_abort(self) -> None: ...


@dataclass(slots=True)
class Reading:
    """What the guard saw of one step. It fills in `norms` and `conditions` if the step is sampled or went bad."""

    is_sampled: bool
    listener: StepListener | None = None
    step: int = 0  # its number, from which a guard counts `steps_back`
    has_pass: bool = False  # this framework took a gradient for weights
    has_update: bool = False  # an optimizer ran outside compiled code, perhaps on the gradients of earlier steps
    compiled_updates: int = 1  # more if a compiled loop in it trains, such as a `scan`: as many as it may have made
    only_accumulates: bool = False  # its gradients wait for the update of a later step
    loss: float | None = None  # of its last pass, before any loss scaling
    bad_weight: bool = False  # its update made a weight NaN or Inf from finite gradients
    bad_state: bool = False  # its update made the optimizer's state NaN or Inf, and left the weights finite
    bad_loss: bool = False  # NaN or Inf, before any loss scaling
    bad_gradient: bool = False
    backward_error: BaseException | None = None
    nan_error: BaseException | None = None  # what the code raised on meeting a NaN; the core fills this in
    bad_replicas: tuple[int, ...] = ()  # if this process runs several: those where it began
    loss_scale: float | None = None  # set if a dynamic loss scaler skips this step, should its gradients be bad
    untested: str = ""  # a sentence, if the guard cannot test all of the step. It is given once, as a warning.
    lost: str = ""  # a sentence, if `undo` cannot put everything back
    norms: dict[str, float | None] = field(default_factory=dict)  # by parameter, unscaled; None: no gradient
    conditions: dict[str, tuple[float, str]] = field(default_factory=dict)  # by a matrix's name: number and dtype
    # The next two are filled in if the step is sampled.
    changes: dict[str, float] = field(default_factory=dict)  # by parameter: |after - before| / |before|
    layer_types: dict[str, str] = field(default_factory=dict)  # by parameter: the class of the layer that holds it
    steps_back: int = 0  # `undo` goes back to the start of the step this many before this one
    other_draws: str = ""  # the name of a random op whose numbers a replay cannot draw again

    def note_pass(self) -> None:
        """Note a pass for weights, as soon as it is known and before any `abort`.

        For one in compiled code that is when the user's call of that code returns.
        """
        self.has_pass = True
        if self.listener is not None:
            self.listener.note_pass()

    def note_update(self) -> None:
        """Note that an optimizer is about to update weights, outside compiled code."""
        self.has_update = True
        if self.listener is not None:
            self.listener.note_update()

    def abort(self) -> NoReturn:
        """End a step that is known to be bad, so that none of the user's code goes on with its results."""
        if self.listener is not None:
            self.listener.note_abort()
        raise Abort


def matrix_at(op: str, file: str | None, line: int | None) -> str:
    """The name, in `Reading.conditions`, of a matrix that is no parameter. A parameter's stands in backticks."""
    if file is None or line is None:
        return f"that enters `{op}`"
    return f"that enters `{op}` at {short_place(Stacks(None).source_at(file, line, ''))}"


class Abort(BaseException):
    """A guard may raise this inside the step, once the reading is bad, so that the update does not run."""
