"""Which readings stop a run."""

from __future__ import annotations

from gradviz.backends.allocators import is_out_of_memory
from gradviz.record.readings import Reading

# A healthy loss scaler skips training steps while it halves its scale. Once the scale is down to 1, it no longer
# enlarges the gradients, and cannot be what makes them overflow.
_SKIPS_UNSCALED = 10
_SKIPS_AT_ANY_SCALE = 130  # more halvings than float32 has room for


class Faults:
    """Judges each training step, allowing for the overflows that a loss scaler skips."""

    def __init__(self) -> None:
        self._skips = 0  # in a row, before this step
        self._scale: float | None = None  # at the last of them

    def of(self, reading: Reading) -> str | None:
        """Say in a clause what went wrong in a training step. None if nothing did."""
        if reading.backward_error is not None:
            is_short = is_out_of_memory(reading.backward_error)
            return "the backward pass ran out of memory" if is_short else "the backward pass raised"
        if reading.bad_loss:
            return "the loss was NaN or Inf"
        if reading.nan_error is not None:
            return f"the code met a NaN and raised {type(reading.nan_error).__name__}"
        if reading.bad_state and not reading.bad_gradient:
            return "the update made the optimizer's state NaN or Inf"
        if not reading.bad_gradient:
            return "the update made a weight NaN or Inf" if reading.bad_weight else None
        if reading.loss_scale is None:
            return "a gradient was NaN or Inf"
        if self._skips + 1 >= (_SKIPS_UNSCALED if reading.loss_scale <= 1 else _SKIPS_AT_ANY_SCALE):
            return f"the loss scaler had skipped {self._skips} steps in a row, and a gradient was still NaN or Inf"
        return None

    def count(self, reading: Reading) -> None:
        """Keep count of the training steps in a row that a loss scaler has skipped."""
        if not reading.bad_gradient or self.of(reading) is not None:
            self._skips, self._scale = 0, None
        elif reading.loss_scale != self._scale or (self._scale or 0) <= 1:  # accumulating calls share one skip
            self._skips, self._scale = self._skips + 1, reading.loss_scale
