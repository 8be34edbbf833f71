"""Lightning: a step is one `run` of its optimization loop, which takes a batch from `training_step` to the update.

A callback would not serve: it hears of a stopped step only after others have saved the weights, and cannot repeat it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

from gradviz.record.cpython.patches import Patches
from gradviz.record.readings import StepCall
from gradviz.watching.steps import Steps
from gradviz.watching.trainers.batches import keep_batch


def adapt(trainer: Any, steps: Steps, patches: Patches) -> None:
    """Patch the loops' classes, and not the trainer, which a strategy may pickle."""

    def run(progress: Any, original: Callable[..., Any], loop: Any, /, *args: Any) -> Any:
        if loop.trainer is not trainer or _is_finding_rate(trainer):
            return original(loop, *args)
        steps.count = trainer.global_step
        return steps.run(_step(partial(original, loop), args, trainer, progress))

    epoch = trainer.fit_loop.epoch_loop
    automatic, manual = epoch.automatic_optimization, epoch.manual_optimization
    patches.wrap(type(automatic), "run", partial(run, automatic.optim_progress))
    patches.wrap(type(manual), "run", partial(run, manual.optim_step_progress))


def _is_finding_rate(trainer: Any) -> bool:
    """Say whether `lr_find` is running, which trains until the loss diverges and then puts the weights back."""
    return any(type(callback).__name__ == "_LRCallback" for callback in trainer.callbacks)


def _step(run: Callable[..., Any], args: tuple[Any, ...], trainer: Any, progress: Any) -> StepCall:
    """Make the call of one step. The last of `args` holds what `training_step` is given."""
    inputs = args[-1]
    restores: list[Any] = [partial(progress.load_state_dict, progress.state_dict()), partial(_end_timing, trainer)]
    batch = next(iter(inputs.values()))
    if "any" in inputs:  # the step takes a `dataloader_iter`
        inputs["any"] = batch = _Rewindable(batch)
    restores.append(batch.rewind if isinstance(batch, _Rewindable) else keep_batch(batch))
    names = partial(dict, model=trainer.lightning_module, optimizers=trainer.optimizers, batch=batch)
    return StepCall(run, args, names=names, go_back=partial(_call_all, restores))


def _call_all(restores: list[Any]) -> None:
    for restore in restores:
        restore()


def _end_timing(trainer: Any) -> None:
    """Stop timing an update that was cut short, since the profiler would refuse to time the next."""
    with suppress(ValueError):
        trainer.profiler.stop("optimizer_step")


class _Rewindable(Iterator[Any]):
    """Stands in for the iterator of a step that fetches its own batches, so that the replay gets the same ones."""

    def __init__(self, iterator: Any) -> None:
        self._iterator = iterator
        self._fetched: list[Any] = []
        self._restores: list[Callable[[], object]] = []
        self._position = 0

    def __getattr__(self, name: str) -> Any:
        return getattr(self._iterator, name)

    def __next__(self) -> Any:
        if self._position == len(self._fetched):
            self._fetched.append(next(self._iterator))
            self._restores.append(keep_batch(self._fetched[-1]))
        self._position += 1
        return self._fetched[self._position - 1]

    def rewind(self) -> None:
        self._position = 0
        _call_all(self._restores)
