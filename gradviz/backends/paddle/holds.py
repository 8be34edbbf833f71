"""How the log lets go of Paddle's tensors and of their copies on the host, and gets the elements back."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import paddle

from gradviz.backends.paddle import internals
from gradviz.backends.paddle.forward.calls import InnerPass
from gradviz.backends.paddle.forward.values import Values
from gradviz.backends.paddle.log_types import LiveStep, LiveValue
from gradviz.backends.paddle.measure import on_host
from gradviz.backends.paddle.state import streams_rewound
from gradviz.record.keeping.histograms import Histograms
from gradviz.record.keeping.holds import Holds
from gradviz.record.movement import sample_arrays
from gradviz.trace.roles import Role
from gradviz.trace.stats import Array


class PaddleHolds(Holds):
    """A value's elements are its copy on the host. The tensor itself is known only while the code holds it."""

    def __init__(self, values: Values) -> None:
        self._values = values
        self._histograms = Histograms()

    def size_of(self, value: LiveValue) -> int:
        return value.live.nbytes

    def is_on_device(self, value: LiveValue) -> bool:
        return not value.live.place.is_cpu_place()

    def loosen(self, steps: Sequence[LiveStep]) -> None:
        self._values.loosen(steps)

    def sample(self, values: Sequence[LiveValue]) -> Sequence[Array | None]:
        return sample_arrays([value.live.array for value in values])

    def let_go(self, values: Sequence[LiveValue]) -> None:
        for value in values:
            step = value.step
            if (stats := value.live.stats) is not None:
                stats.summarise(self._histograms.is_due(value, tuple(value.live.shape)))
            value.live.array = None
            if isinstance(step.origin, np.ndarray):
                step.origin = np.empty(0)  # which still says that it came from NumPy

    def take_back(self, value: LiveValue) -> bool:
        tensor = value.live.original()
        if tensor is None or self._values.is_overwritten(value):
            return False
        value.live.array = on_host(tensor)
        return True

    def can_recompute(self, step: LiveStep) -> bool:
        function = None if step.call is None else step.call.function
        return not (function is None or isinstance(function, InnerPass) or step.role is Role.CUSTOM)

    def recompute(self, step: LiveStep) -> None:
        assert step.call is not None
        with internals.dynamic_mode(), streams_rewound(), paddle.no_grad():
            outputs = step.call.run([value.live.fresh_tensor() for value in step.inputs])
            for value, tensor in zip(step.outputs, outputs, strict=True):
                if value.is_gone:
                    value.live.array = on_host(tensor)
