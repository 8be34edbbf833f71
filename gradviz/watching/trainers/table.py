"""The trainers that can be watched, and how to hear that one begins to train."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from gradviz.record.cpython.imports import FRONT_ENDS, once_imported
from gradviz.record.cpython.patches import Patches
from gradviz.record.run import is_checking
from gradviz.watching.steps import Steps
from gradviz.watching.trainers import keras, lightning, paddle, stable_baselines, transformers


@dataclass(frozen=True, slots=True)
class Library:
    """One class of trainers, subclasses included."""

    module: str
    class_name: str
    entry: str  # the method that trains
    adapt: Callable[[Any, Steps, Patches], None]  # patches the library so that this trainer's steps are judged
    goes_on: bool = False  # scripts often make one run of many calls of the entry

    def trainer_class(self) -> type | None:
        """Give the class, if the user has imported it."""
        return getattr(sys.modules.get(self.module), self.class_name, None)


_SB3 = "stable_baselines3.common"
LIBRARIES = (
    *(Library(name, "Model", "fit", keras.adapt, goes_on=True) for name in FRONT_ENDS),
    Library("lightning.pytorch.trainer.trainer", "Trainer", "fit", lightning.adapt),
    Library("pytorch_lightning.trainer.trainer", "Trainer", "fit", lightning.adapt),
    Library("transformers.trainer", "Trainer", "train", transformers.adapt),
    Library("paddle.hapi.model", "Model", "fit", paddle.adapt, goes_on=True),
    Library(f"{_SB3}.on_policy_algorithm", "OnPolicyAlgorithm", "learn", stable_baselines.adapt, goes_on=True),
    Library(f"{_SB3}.off_policy_algorithm", "OffPolicyAlgorithm", "learn", stable_baselines.adapt, goes_on=True),
)

_watched: set[int] = set()  # the ids of trainers


def library_of(candidate: object) -> Library | None:
    """Find the library whose trainer this is. None if it is no trainer."""
    return next((each for each in LIBRARIES if issubclass(type(candidate), each.trainer_class() or ())), None)


def is_watched(trainer: object) -> bool:
    """Say whether any watcher judges the trainer's steps at present."""
    return id(trainer) in _watched


@contextmanager
def watching(trainer: object, library: Library, steps: Steps) -> Iterator[None]:
    """Have `steps` judge the trainer's steps inside the block, unless another watcher does so already."""
    with Patches() as patches:
        if not is_watched(trainer):
            _watched.add(id(trainer))
            patches.callback(_watched.discard, id(trainer))
            library.adapt(trainer, steps, patches)
        yield


@contextmanager
def around_entries(around: Callable[[Any, Library], AbstractContextManager[object]]) -> Iterator[None]:
    """Make each trainer train inside `around(trainer, library)`, also if the block is what imports its library."""

    def enter(library: Library, original: Callable[..., Any], trainer: object, /, *args: Any, **kwargs: Any) -> Any:
        if is_checking():
            return original(trainer, *args, **kwargs)
        with around(trainer, library):
            return original(trainer, *args, **kwargs)

    def install(library: Library) -> None:
        patches.wrap(library.trainer_class(), library.entry, partial(enter, library))

    with Patches() as patches:
        for each in LIBRARIES:
            patches.enter_context(once_imported(each.module, partial(install, each)))
        yield
