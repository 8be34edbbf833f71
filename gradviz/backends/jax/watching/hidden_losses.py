"""Testing the loss of a jitted function that does not return it as it is. It can be NaN while no gradient is.

If the function returns a total of the loss, that is tested like any result. Else a copy that computes only the loss
runs beside it.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from gradviz.backends.jax import internals
from gradviz.backends.jax.watching.tapped_functions import JitCall, TappedFunctions
from gradviz.backends.jax.watching.totals import Total, totals


class HiddenLoss:
    """What is known of one program's loss. It is also the `variant` of the copies that read nothing else."""

    def __init__(self, call: JitCall, tapped: TappedFunctions) -> None:
        self.totals: list[Total] = totals(tapped.trace_losses(call, self))
        self._factor: float | None = None  # from the last total to the loss

    def estimate(self, inputs: Sequence[Any], outputs: Sequence[Any], measured: float | None) -> float | None:
        """Give a call's loss from its total. A loss that a copy has `measured` is exact, and sets the proportion."""
        if isinstance(outputs[self.totals[-1].result], internals.Tracer):
            return measured
        total = self.totals[-1].read(inputs, outputs)
        if measured is None:
            return None if self._factor is None else self._factor * total
        if total and math.isfinite(measured / total):
            self._factor = measured / total
        return measured
