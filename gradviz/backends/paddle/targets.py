"""Targets that are not plain callables: a layer or a `paddle.Model` with a batch, and a static program's loss."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from inspect import signature
from typing import Any

import paddle

from gradviz.backends.paddle.elements import is_tensor
from gradviz.backends.paddle.layers import is_layer
from gradviz.backends.protocol import Options
from gradviz.errors import WrongTypeError


def adapt(target: Any, args: tuple[object, ...], options: Options) -> Callable[[], object] | None:
    if is_tensor(target):
        raise WrongTypeError(
            "The target is a tensor, which was computed before the check: pass a function that computes it, "
            "as in check(lambda: loss_fn(model(x), y))."
        )
    if issubclass(type(target), paddle.pir.Value):
        if args:
            raise WrongTypeError("A static program takes no arguments: pass its feed as inputs={'x': batch}.")
        return lambda: target
    if issubclass(type(target), paddle.Model):
        if len(args) != 2:
            raise WrongTypeError("A paddle.Model needs a batch: call check(model, x, y).")
        return partial(target.train_batch, *(part if isinstance(part, list | tuple) else [part] for part in args))
    if is_layer(target):
        _refuse_wrong_arguments(target, args)
    return None


def _refuse_wrong_arguments(layer: Any, args: tuple[object, ...]) -> None:
    try:
        form = signature(getattr(layer.forward, "dygraph_function", layer.forward))
    except (TypeError, ValueError):
        return
    try:
        form.bind(*args)
    except TypeError:
        raise WrongTypeError(
            f"{type(layer).__name__}.forward does not take {len(args)} argument{'s' * (len(args) != 1)}, and a layer "
            "has no loss: call check(model, x) for its output, or check(lambda: loss_fn(model(x), y))."
        ) from None
