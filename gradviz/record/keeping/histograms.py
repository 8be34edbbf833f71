"""Which of the values that are let go are worth a histogram, which costs many times what the other details do."""

from __future__ import annotations

from collections import Counter

from gradviz.record.log import Value
from gradviz.trace.roles import LEAVES, Role

_AT_A_PLACE = 4


class Histograms:
    """Only data and the results of stops get one, the first few from each place, for the rules on a loss's targets."""

    def __init__(self) -> None:
        self._counts: Counter[object] = Counter()

    def is_due(self, value: Value, shape: tuple[int, ...]) -> bool:
        """Count a value that is about to be let go, and say whether it gets a histogram."""
        step = value.step
        is_data = not value.derived or step.role in LEAVES or step.role is Role.STOP
        if value.holder is not None or step.role is Role.GRADIENT or not is_data:
            return False
        place = step.op, step.stack, None if step.inputs else shape  # one line may bring in several arrays
        self._counts[place] += 1
        return self._counts[place] <= _AT_A_PLACE
