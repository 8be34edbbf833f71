"""Steps that a NaN ends before their pass, where no guard can see it.

The code may test its loss and skip the pass, or an op may refuse a NaN, as `binary_cross_entropy` and PyTorch's
distributions do. Nothing is looked at in a step that takes its pass and raises nothing.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from traceback import walk_tb
from typing import Any

import numpy as np

from gradviz.backends.allocators import is_out_of_memory
from gradviz.record.readings import Reading, StepCall
from gradviz.record.rehearsal.objects.kinds import kind_of
from gradviz.record.request import Target
from gradviz.record.source.files import is_top_level
from gradviz.record.source.lookups import Lookup
from gradviz.record.source.loop_bodies import origin_of
from gradviz.watching.bad_step import BadStep

Variables = Mapping[str, object]
_NAN_IN_A_MESSAGE = re.compile(r"\bnans?\b", re.IGNORECASE)


class SkippedLoss:
    """Finds the loss of an iteration that has skipped its pass, among what the line of that pass names."""

    def __init__(self, at_pass: Sequence[Lookup], variables: Variables) -> None:
        # What is NaN or Inf from the start, such as a bound, is no loss.
        self._candidates = [each for each in at_pass if not is_bad_loss(each.value_among(variables))]
        self._found: Lookup | None = None

    def is_among(self, variables: Variables) -> bool:
        """Say whether one of those numbers is NaN or Inf, and remember which."""
        self._found = next((each for each in self._candidates if is_bad_loss(each.value_among(variables))), None)
        return self._found is not None

    def returned_by(self, target: Target, variables: Callable[[], Variables]) -> Target:
        """Have the replay return the loss that was found, if any, so that the check takes the skipped pass."""
        if (found := self._found) is None:
            return target
        call = partial(_up_to_its_test, target.call, lambda: found.value_among(variables()))
        return replace(target, call=call, roots=target.roots or (target.call,))


def _up_to_its_test(body: Callable[[], object], loss: Callable[[], object]) -> object:
    """Run a loop's body and give its new loss, also if a statement of the body then exits or raises."""
    stale = loss()
    try:
        body()
    except (Exception, SystemExit) as error:
        *_, (raiser, _) = walk_tb(error.__traceback__)
        if isinstance(error, Exception) and (origin_of(raiser.f_code) is None or loss() is stale):
            raise
    return None if loss() is stale else loss()


def note_early_nan(reading: Reading, call: StepCall, error: BaseException | None, has_trained: bool) -> None:
    """Add such a NaN to a reading that has no fault, given what the step raised.

    Until the code `has_trained`, an exception's words do not count, since they may be about its set-up.
    """
    reading.bad_loss = not reading.has_pass and call.has_bad_loss()
    if not isinstance(error, Exception) or isinstance(error, BadStep) or is_out_of_memory(error):
        return
    if _was_raised_beside_nan(error) or (has_trained and not reading.has_pass and _is_about_nan(error)):
        reading.nan_error = error


def is_bad_loss(value: Any) -> bool:
    """Say whether it is a tensor of one number, which is NaN or Inf."""
    with suppress(Exception):  # it may have no values, or none that are real
        return _is_tensor(value) and math.prod(value.shape) == 1 and _holds_nan(value - value)
    return False


def _is_about_nan(error: BaseException) -> bool:
    """Say whether the exception speaks of a NaN, which is all that compiled code leaves of one."""
    return bool(_NAN_IN_A_MESSAGE.search(str(error)))


def _was_raised_beside_nan(error: BaseException) -> bool:
    """Say whether a tensor among the variables of the function that raised holds a NaN."""
    frames = [frame for frame, _ in walk_tb(error.__traceback__)]
    if not frames or is_top_level(frames[-1].f_code):
        return False
    return any(_is_tensor(value) and _holds_nan(value) for value in frames[-1].f_locals.values())


def _is_tensor(value: object) -> bool:
    """Say whether it is a framework's array. NumPy's hold data, where a NaN may well stand for a missing value."""
    return kind_of(value).is_array and not isinstance(value, np.ndarray)


def _holds_nan(tensor: Any) -> bool:
    with suppress(Exception):  # it may have no values, or no comparison
        differs = tensor != tensor
        return bool(differs.any() if hasattr(differs, "any") else np.any(differs))
    return False
