"""Keras: a step is one batch of the training function that `fit` calls."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import partial
from itertools import count, islice
from typing import Any, Protocol, cast, runtime_checkable

from gradviz.backends import watching_of
from gradviz.errors import WrongValueError
from gradviz.record.backend import WatchingKeras
from gradviz.record.cpython.patches import Patches
from gradviz.record.readings import StepCall
from gradviz.record.run import is_checking
from gradviz.watching.steps import Steps

_FRAMEWORKS = ("tensorflow", "torch", "jax")


@runtime_checkable
class _WatchingStatelessKeras(Protocol):
    """What a backend adds if `fit` hands the model's state to its training function, and gets the new state back."""

    def for_fit(self, train_on_all: Callable[[Any], Any], model: Any) -> Callable[..., Any]:
        """Give a function that trains the model's variables on some batches the form in which `fit` calls it."""


@runtime_checkable
class _WatchingTracedKeras(Protocol):
    """What a backend adds if `fit` traces its step for what an iterator may give, and not for each batch."""

    def expect_batches(self, train_function: Any, model: Any, batches: Any) -> None:
        """Hear of the iterator whose batches are about to be trained on one by one."""


def adapt(model: Any, steps: Steps, patches: Patches) -> None:
    """Patch the class, and not the model, since Keras tracks what is set on a model."""
    watching = _watching_for(model)
    plain: dict[object, Any] = {}  # by the watched function that stands for it
    on_batches: dict[object, Callable[[Any], Any]] = {}  # by the plain function

    def make_train_function(original: Any, owner: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Let Keras make or keep its own function, and put a watched one in its place."""
        if owner is not model:
            return original(owner, *args, **kwargs)
        unwatch()
        made = original(model, *args, **kwargs)
        if is_checking():
            return made
        if model.train_function not in on_batches:
            on_batches[model.train_function] = watching.on_batches(model.train_function, model)
        watched = _one_by_one(on_batches[model.train_function], watching, model, steps)
        if isinstance(watching, _WatchingStatelessKeras):
            watched = watching.for_fit(watched, model)
        plain[watched], model.train_function = model.train_function, watched
        return watched

    def unwatch() -> None:
        if getattr(model, "train_function", None) in plain:
            model.train_function = plain.pop(model.train_function)

    patches.callback(unwatch)
    patches.wrap(type(model), "make_train_function", make_train_function)


def _watching_for(model: Any) -> WatchingKeras:
    """Find the backend of the framework that the model runs on. That of tf_keras is always TensorFlow."""
    keras = sys.modules.get("keras")
    framework = keras.backend.backend() if keras and isinstance(model, keras.Model) else "tensorflow"
    if framework not in _FRAMEWORKS:
        raise WrongValueError(
            f"Keras's fit cannot be watched on its {framework} backend: use tensorflow, torch or jax, or watch a "
            "step function of your own."
        )
    return cast(WatchingKeras, watching_of(framework))


def _one_by_one(
    train_on: Callable[[Any], Any], watching: WatchingKeras, model: Any, steps: Steps
) -> Callable[[Any], Any]:
    """Make a training function for `fit` that takes as many batches as the model's own, each as a watched step.

    If `train_on` is the model's own training function, it takes the iterator and fetches its one batch by itself.
    """
    own = model.train_function
    expect_batches = watching.expect_batches if isinstance(watching, _WatchingTracedKeras) else None
    optimizer = getattr(model.optimizer, "inner_optimizer", model.optimizer)
    per_update = getattr(optimizer, "gradient_accumulation_steps", None) or 1
    numbers = count(_batches_done(optimizer) or steps.count * per_update)

    def step(batch: Any) -> Any:
        steps.count = next(numbers) // per_update
        return steps.run(StepCall(train_on, (batch,), names=partial(dict, model=model)))

    def train_function(batches: Any) -> Any:
        if expect_batches is not None:
            expect_batches(own, model, batches)
        wanted = watching.batches_per_call(model)  # tf_keras lowers it for an epoch's last call
        logs = [step(batch) for batch in islice(batches, wanted)]
        if not logs:
            raise StopIteration
        return logs[-1]

    return step if train_on is own else train_function


def _batches_done(optimizer: Any) -> int:
    """Read the optimizer's count of batches. It stays 0 if the model's own `train_step` uses other optimizers."""
    counter = getattr(optimizer, "_iterations", None)
    return 0 if counter is None else int(counter.numpy())
