"""How a run ended: its first exception, or the reason why there is nothing to check."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from gradviz.errors import WrongTypeError, WrongValueError
from gradviz.record.assemble import failure_of
from gradviz.record.failures import describe, failure_of_passes
from gradviz.record.log import Log, PassRecord
from gradviz.record.passes import pick_loss
from gradviz.record.source.frames import Stacks
from gradviz.trace.model import Failure, FailureKind, Trace
from gradviz.trace.roles import Role

_LONGEST_CHAIN = 100


def first_failure(
    error: BaseException | None,
    log: Log,
    trace: Trace,
    stacks: Stacks,
    is_about_missing_gradients: Callable[[BaseException], bool],
) -> Failure | None:
    """The exception that ended the code, tied to its op where one raised it; else the first one of a derivative."""
    if error is None:
        return failure_of_passes(trace)
    causes = list(causes_of(error))
    for raised in [*(raised for record in log.passes for raised in record.gradients.raised), *reversed(log.raised)]:
        if any(raised.error is cause for cause in causes):
            return failure_of(raised)
    stack = stacks.of_traceback(error.__traceback__)
    return Failure(FailureKind.CODE, describe(error), None, stack, "", is_about_missing_gradients(error))


def failure_after_toggles(first: Trace, toggled: Trace) -> Failure | None:
    """Keep the code's exception, unless it came from a derivative or from a missing gradient that now arrives."""
    if first.failure is not None and first.failure.about_missing_gradients:
        stays = any(backward.gradients.get(name) is None for backward in toggled.passes for name in backward.requested)
    else:
        stays = first.failure is not None and failure_of_passes(first) is None
    return first.failure if stays else failure_of_passes(toggled)


def refuse_nothing_to_check(log: Log, records: Sequence[PassRecord], result: object) -> None:
    """For code that ran to its end: raise for misuse, if there is no loss or no parameter."""
    if log.updates and not records:
        raise WrongValueError(
            "An update ran and no gradient was taken: differentiate the loss first, as with `loss.backward()`."
        )
    if not records:
        kind = "nothing" if result is None else f"a {type(pick_loss(result)).__name__}"
        hint = "call it" if callable(result) else "end in the loss, as a tensor"
        raise WrongTypeError(f"The code returned {kind} and took no gradient, so there is nothing to follow: {hint}.")
    roots = [root for record in records for root in record.roots]
    if roots and all(root.step.role is Role.INPUT and root.holder is None for root in roots):
        raise WrongValueError("The loss was computed before the check: put the code that computes it under the check.")
    if not any(holder.weight is not None for holder in log.holders):
        raise WrongValueError("The code read no trainable variable: name the tensors to differentiate by in `wrt`.")


def drop_tracebacks(error: BaseException | None, log: Log) -> None:
    """Have the run's exceptions let go of their frames, whose variables may hold all of a step's tensors."""
    raised = [*log.raised, *(each for record in log.passes for each in record.gradients.raised)]
    for first in (error, *(each.error for each in raised)):
        for cause in causes_of(first):
            cause.__traceback__ = None


def causes_of(error: BaseException | None) -> Iterator[BaseException]:
    """Give an exception and those that led to it, since a library may raise a copy with more context."""
    for _ in range(_LONGEST_CHAIN):
        if error is None:
            return
        yield error
        error = error.__cause__ or error.__context__
