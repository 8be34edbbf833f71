"""`watch` and the watcher that it returns."""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, Self

from gradviz.backends import imported_watching
from gradviz.errors import WrongTypeError, WrongValueError
from gradviz.paths import as_path, check_writable
from gradviz.record.readings import StepCall
from gradviz.record.request import require_count
from gradviz.record.source.names import listed, names_seen_by, without_partials
from gradviz.render.export.saving import destination, write_atomically
from gradviz.render.history import history_svg
from gradviz.watching.block import Block
from gradviz.watching.steps import Steps
from gradviz.watching.trainers.table import library_of


def watch(
    target: object, /, *, wrt: object = None, every: int = 50, save: str | os.PathLike[str] | None = None
) -> Watcher:
    """Train at full speed, and stop with `BadStep` at the first step whose loss or gradients are not finite.

    Args:
        target: A function that runs one training step, to be called through the watcher; or a trainer, which is
            watched inside `with watcher:`. That is a Keras model, a Lightning or Transformers `Trainer`, a
            `paddle.Model`, or a Stable-Baselines3 algorithm.
        wrt: The parameters, as for `check`. By default, those that the step takes gradients for.
        every: Each layer's gradient norm is kept once in this many steps.
        save: A .json, .html, .svg or .dot file for the bad step's report.
    """
    require_count("every", every)
    # Absolute, because a long job may change the working folder.
    path = None if save is None else Path(os.path.abspath(destination(save)))
    wrt = listed(wrt)
    is_trainer = library_of(target) is not None
    for watching in imported_watching():
        watching.refuse(None if is_trainer else target, wrt)
    if not is_trainer:
        _require_step(target)
    return Watcher(target, wrt, int(every), path)


def _require_step(target: object) -> None:
    """Raise for what plainly cannot be called to run one training step."""
    function = without_partials(target)
    owner = getattr(function, "__self__", None)
    if (library := library_of(owner)) and function == getattr(owner, library.entry):
        raise WrongTypeError(
            f"`{library.entry}` runs a whole training, not one step: write `with gradviz.watch(trainer):` around its "
            f"call, where `trainer` is the {type(owner).__name__}."
        )
    if inspect.isclass(function):
        what = f"The class {function.__name__}"
    elif inspect.isgeneratorfunction(function) or inspect.iscoroutinefunction(function):
        what = "A generator or an async function, whose call runs none of its code,"
    elif not callable(function):
        what = f"A {type(function).__name__}"
    else:
        return
    raise WrongTypeError(
        f"{what} cannot be watched: pass the function that runs one training step, a Keras model, a Lightning or "
        "Transformers Trainer, a paddle.Model, or a Stable-Baselines3 algorithm."
    )


class Watcher:
    """Call it in place of the step, or use it in `with` around a trainer's run. It displays as a live plot."""

    def __init__(self, target: Any, wrt: object, every: int, path: Path | None) -> None:
        self._target = target
        self._library = library_of(target)
        self._steps = Steps(wrt, every, path)
        self._blocks: list[Block] = []

    @property
    def history(self) -> dict[str, tuple[list[int], list[float]]]:
        """Each layer's sampled steps, and its gradient norms at them. No gradient counts as 0."""
        return self._steps.samples.by_layer()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the plot of the history as an .svg file."""
        file = as_path(path)
        if file.suffix.lower() != ".svg":
            raise WrongValueError(f"A watcher saves its plot as SVG: end the name {file} in .svg.")
        check_writable(file)
        write_atomically(file, history_svg(self._steps.samples.history()))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._library is not None:
            raise WrongTypeError(
                f"The watcher of a {type(self._target).__name__} cannot be called: write `with watcher:` around the "
                f"call of its `{self._library.entry}`."
            )
        return self._step(self._target, *args, **kwargs)

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self._target)

    def __get__(self, instance: object, owner: type | None = None) -> Callable[..., Any]:
        """Bind to an instance as the watched method would, so that `watch` works as a decorator in a class."""
        if instance is None or self._library is not None or not hasattr(self._target, "__get__"):
            return self
        return partial(self._step, self._target.__get__(instance, owner))

    def __enter__(self) -> Self:
        block = Block(self._target, self._library, self._steps)
        block.__enter__()
        self._blocks.append(block)
        return self

    def __exit__(self, *exception: object) -> None:
        self._blocks.pop().__exit__(*exception)
        self._steps.plot.refresh()

    def __repr__(self) -> str:
        return f"<gradviz watcher: {self._steps.count:,} steps>"

    def _ipython_display_(self, **_: Any) -> None:
        self._steps.plot.show(repr(self))

    def _repr_html_(self) -> str:
        """Give the plot as it is now, for notebooks that do not run IPython, such as marimo."""
        return self._steps.plot.html()

    def _step(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        for block in self._blocks:
            block.note_call()
        return self._steps.run(StepCall(function, args, kwargs, partial(names_seen_by, function, args)))
