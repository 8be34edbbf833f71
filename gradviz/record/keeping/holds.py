"""A backend's share of letting tensors go."""

from __future__ import annotations

from collections.abc import Sequence

from gradviz.record.log import Step, Value
from gradviz.trace.stats import Array


class Holds:
    """How a backend holds the elements of values. As it stands, it is that of a backend which keeps everything."""

    def size_of(self, value: Value) -> int:
        """Count the bytes of a value's elements. 0 for one that cannot be let go. It is called for every value."""
        return 0

    def is_on_device(self, value: Value) -> bool:
        """Say whether a large value lies on an accelerator, where memory is scarcer."""
        return False

    def loosen(self, steps: Sequence[Step]) -> None:
        """Hold no more of these steps than their outputs' elements: no graph, no tape, no array that a view is of.

        A lean run calls it once for each step, before any of its outputs is let go.
        """

    def sample(self, values: Sequence[Value]) -> Sequence[Array | None]:
        """Sample weights or gradients that are about to be let go, as `Gauge.sample` does."""
        return [None] * len(values)

    def let_go(self, values: Sequence[Value]) -> None:
        """Measure the values, details included, and drop every hold on their elements.

        That covers a step's `call` and `origin`, and the table from tensors to values, which must still know a tensor
        for as long as the code holds it. Shape, dtype and statistics stay readable, and `Measures.elements` gives None.
        It is called again for a value that was recomputed, whose statistics stay as they are.
        """
        raise NotImplementedError

    def take_back(self, value: Value) -> bool:
        """Give a value its elements again if the code still holds them unchanged, and say whether it does."""
        return False

    def can_recompute(self, step: Step) -> bool:
        """Say whether running the op again on its inputs gives the same outputs, random draws included."""
        return False

    def recompute(self, step: Step) -> None:
        """Run the op again, unrecorded, and give their elements back to the outputs that are `is_gone`."""
        raise NotImplementedError
