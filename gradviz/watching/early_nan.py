"""Steps that a NaN ends before their pass, where no guard can see it.

The code may test its loss and skip the pass, or an op may refuse a NaN, as `binary_cross_entropy` and PyTorch's
distributions do. Nothing is looked at in a step that takes its pass and raises nothing.
"""

from __future__ import annotations

import math
import re
from contextlib import suppress
from traceback import walk_tb
from typing import Any

import numpy as np

from gradviz.backends.allocators import is_out_of_memory
from gradviz.record.readings import Reading, StepCall
from gradviz.record.rehearsal.objects.kinds import kind_of
from gradviz.record.source.files import is_top_level
from gradviz.watching.bad_step import BadStep

_NAN_IN_A_MESSAGE = re.compile(r"\bnans?\b", re.IGNORECASE)


def note_early_nan(reading: Reading, call: StepCall, error: BaseException | None, has_trained: bool) -> None:
    """Add such a NaN to a reading that has no fault, given what the step raised.

    Until the code `has_trained`, an exception's words do not count, since they may be about its set-up.
    """
    reading.bad_loss = not reading.has_pass and call.bad_loss() is not None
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
