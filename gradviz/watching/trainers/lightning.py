"""Lightning: a step is one `run` of its optimization loop, which takes a batch from `training_step` to the update.

A callback would not serve: it hears of a stopped step only after others have saved the weights, and cannot repeat it.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from gradviz.record.cpython.patches import Patches
from gradviz.record.readings import StepCall
from gradviz.watching.steps import Steps
from gradviz.watching.warning import warn

_IN_OTHER_PROCESSES = (
    "This Trainer's strategy trains in spawned or forked processes, so nothing is being watched: use "
    '`strategy="ddp"` in a script, or one device.'
)


def adapt(trainer: Any, steps: Steps, patches: Patches) -> None:
    """Patch the loops' classes, and not the trainer, which a strategy may pickle."""
    if hasattr(trainer.strategy.launcher, "_start_method"):  # `ddp_spawn` and `ddp_notebook`
        warn(_IN_OTHER_PROCESSES)
        return

    def run(progress: Any, original: Callable[..., Any], loop: Any, /, *args: Any) -> Any:
        if loop.trainer is not trainer or _is_finding_rate(trainer):
            return original(loop, *args)
        steps.count = trainer.global_step
        return steps.run(_step(partial(original, loop, *args[:-1]), args[-1], trainer, progress))

    epoch = trainer.fit_loop.epoch_loop
    automatic, manual = epoch.automatic_optimization, epoch.manual_optimization
    patches.wrap(type(automatic), "run", partial(run, automatic.optim_progress))
    patches.wrap(type(manual), "run", partial(run, manual.optim_step_progress))


def _is_finding_rate(trainer: Any) -> bool:
    """Say whether `lr_find` is running, which trains until the loss diverges and then puts the weights back."""
    return any(type(callback).__name__ == "_LRCallback" for callback in trainer.callbacks)


def _step(run: Callable[[Any], Any], inputs: dict[str, Any], trainer: Any, progress: Any) -> StepCall:
    """Make the call of one step. `inputs` are for `training_step`: a batch and its index, or an iterator of batches."""
    counts = progress.state_dict()

    def step(*values: Any) -> Any:
        return run(OrderedDict(zip(inputs, values, strict=True)))

    def go_back() -> None:
        progress.load_state_dict(counts)
        with suppress(ValueError):  # an update that was cut short is still being timed, and the next would be refused
            trainer.profiler.stop("optimizer_step")

    values = tuple(inputs.values())
    names = partial(dict[str, object], model=trainer.lightning_module, optimizers=trainer.optimizers, batch=values[0])
    return StepCall(step, values, names=names, go_back=go_back, batch=values[0])
