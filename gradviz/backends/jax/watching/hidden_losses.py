"""Testing the loss of a jitted function that does not return it as it is. It can be NaN while no gradient is.

There are three ways, of which the first that works is taken:

1. The function returns a total of the loss, which is tested like any result.
2. A twin that returns the loss too runs in its place, if XLA has compiled that to the function's own kernels.
3. A copy that computes the loss alone runs beside it.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import jax

from gradviz.backends.jax import internals
from gradviz.backends.jax.watching import contexts
from gradviz.backends.jax.watching.bare_loops import BareLoop
from gradviz.backends.jax.watching.constants import are_equal, constants_of
from gradviz.backends.jax.watching.kernels import begins_like
from gradviz.backends.jax.watching.tapped_functions import JitCall, TappedFunctions
from gradviz.backends.jax.watching.totals import Total, totals


class HiddenLoss:
    """What is known of one program's loss. It is also the `variant` of the copies that read nothing else."""

    def __init__(self, call: JitCall, tapped: TappedFunctions) -> None:
        self.totals: list[Total] = totals(tapped.trace_losses(call, self))
        self._factor: float | None = None  # from the last total to the loss
        self._has_twin: dict[object, bool] = {}  # by the shardings of the inputs

    def has_twin(self, call: JitCall, tapped: TappedFunctions, inputs: Sequence[Any]) -> bool:
        """Say whether the call needs a twin, and has one that changes no bit. The first answer takes a compilation."""
        if self.totals or isinstance(call.function, BareLoop) or internals.current_trace() is not internals.EVAL_TRACE:
            return False
        shardings = tuple(getattr(each, "sharding", None) for each in inputs)
        if shardings not in self._has_twin:
            with contexts.as_unwatched():
                own = call.as_written().trace(*call.args, **call.kwargs)
            self._has_twin[shardings] = False
            with suppress(Exception):  # a twin only saves time, so one that does not compile must not end the run
                self._has_twin[shardings] = _round_alike(tapped.trace_twin(call, self), own)
        return self._has_twin[shardings]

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


def _round_alike(twin: Any, own: Any) -> bool:
    """Say whether a traced twin gives the very bits of the traced function.

    Code can differ from one trace to the next, as when it draws from NumPy or reads a global that has changed.
    """
    constants = constants_of(own.jaxpr)
    return (
        jax.tree.structure(twin.out_info[0]) == jax.tree.structure(own.out_info)
        and all(any(are_equal(each, known) for known in constants) for each in constants_of(twin.jaxpr))
        and begins_like(twin.lower().compile(), own.lower().compile())
    )
