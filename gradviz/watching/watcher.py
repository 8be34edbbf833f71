"""`watch` and the watcher that it returns."""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, Self

from gradviz.backends import imported_watching
from gradviz.errors import WrongTypeError, WrongValueError
from gradviz.paths import as_path, check_writable
from gradviz.record.readings import StepCall
from gradviz.record.request import require_count
from gradviz.record.source.names import listed, names_seen_by
from gradviz.render.export.saving import destination, write_atomically
from gradviz.render.history import history_svg
from gradviz.watching.fit import is_keras_model, watching_fit
from gradviz.watching.steps import Steps


def watch(
    target: object, /, *, wrt: object = None, every: int = 50, save: str | os.PathLike[str] | None = None
) -> Watcher:
    """Train at full speed, and stop with `BadStep` at the first step whose loss or gradients are not finite.

    Args:
        target: A function that runs one training step, to be called through the watcher; or a Keras model, whose
            `fit` is watched inside `with watcher:`.
        wrt: The parameters, as for `check`. By default, those that the step takes gradients for.
        every: Each layer's gradient norm is kept once in this many steps.
        save: A .json, .html, .svg or .dot file for the bad step's report.
    """
    require_count("every", every)
    # Absolute, because a long job may change the working folder.
    path = None if save is None else Path(os.path.abspath(destination(save)))
    wrt = listed(wrt)
    if not is_keras_model(target):
        for watching in imported_watching():
            watching.refuse(target, wrt)
        if not callable(target):
            raise WrongTypeError(
                f"A {type(target).__name__} cannot be watched: pass the function that runs one training step, "
                "or a Keras model."
            )
    return Watcher(target, wrt, int(every), path)


class Watcher:
    """Call it in place of the step, or use it in `with` around `fit`. It displays as a live plot."""

    def __init__(self, target: Any, wrt: object, every: int, path: Path | None) -> None:
        self._target = target
        self._is_model = is_keras_model(target)
        self._wrt = wrt
        self._steps = Steps(wrt, every, path, counts_calls=True)
        self._blocks: list[ExitStack] = []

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
        if self._is_model:
            raise WrongTypeError("A model's watcher cannot be called: write `with watcher:` around model.fit(...).")
        return self._step(self._target, *args, **kwargs)

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self._target)

    def __get__(self, instance: object, owner: type | None = None) -> Callable[..., Any]:
        """Bind to an instance as the watched method would, so that `watch` works as a decorator in a class."""
        if instance is None or self._is_model or not hasattr(self._target, "__get__"):
            return self
        return partial(self._step, self._target.__get__(instance, owner))

    def __enter__(self) -> Self:
        block = ExitStack()
        if self._is_model and not self._blocks:
            block.enter_context(watching_fit(self._target, self._wrt, self._step))
        self._blocks.append(block)
        return self

    def __exit__(self, *exception: object) -> None:
        self._blocks.pop().close()
        self._steps.plot.refresh()

    def __repr__(self) -> str:
        return f"<gradviz watcher: {self._steps.count:,} steps>"

    def _ipython_display_(self, **_: Any) -> None:
        self._steps.plot.show(repr(self))

    def _repr_html_(self) -> str:
        """Give the plot as it is now, for notebooks that do not run IPython, such as marimo."""
        return self._steps.plot.html()

    def _step(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        names = partial(dict, model=self._target) if self._is_model else partial(names_seen_by, function, args)
        return self._steps.run(StepCall(function, args, kwargs, names))
