"""The Transformers `Trainer`: a step runs from `training_step` to the callback after the update or the accumulation."""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from gradviz.record.cpython import interrupts
from gradviz.record.cpython.patches import Patches
from gradviz.record.readings import Abort, StepCall
from gradviz.record.run import is_checking
from gradviz.watching.steps import Steps


def adapt(trainer: Any, steps: Steps, patches: Patches) -> None:
    """Patch the trainer's loop. It lies inside the search for a batch size, which may start it several times."""
    patches.wrap(trainer, "_inner_training_loop", partial(_train, trainer, steps))


def _train(trainer: Any, steps: Steps, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Run the loop with each step guarded. A guard that stops a step leaves the loop, and the step is judged here."""
    if is_checking():
        return original(*args, **kwargs)
    with interrupts.Careful(), ExitStack() as at_end:
        at_end.callback(steps.let_go)
        at_end.enter_context(Patches()).wrap(trainer, "training_step", partial(_begin_step, trainer, steps))
        callback = _ending_callback(steps)
        trainer.callback_handler.callbacks.insert(0, callback)  # before any that might save the weights
        at_end.callback(trainer.remove_callback, callback)
        try:
            result = original(*args, **kwargs)
        except (Abort, Exception) as error:
            steps.end(error)
            raise
        steps.end()
        return result


def _begin_step(
    trainer: Any, steps: Steps, original: Callable[..., Any], /, model: Any, inputs: Any, *args: Any, **kwargs: Any
) -> Any:
    """Put up the guards, and run `training_step`. They stay up for the update."""
    if not is_checking():
        steps.end()  # of a subclass's loop that calls no callback
        steps.count = trainer.state.global_step
        names = partial(dict[str, object], model=trainer.model, optimizer=trainer.optimizer, inputs=inputs)
        repeat = partial(_whole_step, trainer, original)
        steps.begin(StepCall(repeat, (model, inputs, *args), kwargs, names, batch=inputs))
    return original(model, inputs, *args, **kwargs)


def _whole_step(trainer: Any, training_step: Callable[..., Any], /, model: Any, *args: Any, **kwargs: Any) -> None:
    """Do what the trainer's loop does with one batch, but for logs, callbacks and checkpoints."""
    training_step(model, *args, **kwargs)
    if trainer.accelerator.sync_gradients:
        if trainer.args.max_grad_norm:
            trainer.accelerator.clip_grad_norm_(model.parameters(), trainer.args.max_grad_norm)
        trainer.optimizer.step()


def _ending_callback(steps: Steps) -> object:
    """Make the callback that ends a step, before the schedule and `global_step` move on."""

    def end_step(*_: object, **__: object) -> None:
        steps.end()

    base = sys.modules["transformers.trainer_callback"].TrainerCallback
    return type("GradvizWatch", (base,), {"on_optimizer_step": end_step, "on_substep_end": end_step})()
