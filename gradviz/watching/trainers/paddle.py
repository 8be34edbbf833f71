"""A `paddle.Model`: a step is one call of `train_batch`, which its callbacks could neither stop nor repeat."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from gradviz.record.cpython.patches import Patches
from gradviz.record.readings import StepCall
from gradviz.watching.steps import Steps


def adapt(model: Any, steps: Steps, patches: Patches) -> None:
    """Patch the model, and count its updates, which it does not do itself."""

    def train_batch(original: Callable[..., Any], inputs: Any, labels: Any = None, update: bool = True) -> Any:
        number = steps.count
        names = partial(dict[str, object], model=model.network, optimizer=model._optimizer, inputs=inputs)
        result = steps.run(StepCall(original, (inputs, labels, update), names=names, batch=(inputs, labels)))
        if not update:
            steps.count = number
        return result

    patches.wrap(model, "train_batch", train_batch)
