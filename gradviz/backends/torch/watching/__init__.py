"""`watch` for PyTorch, and for Keras 3 on it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch

from gradviz.backends.torch.forward.modules import is_module
from gradviz.backends.torch.parameters import wrt_leaves
from gradviz.backends.torch.watching.guard import TorchGuard
from gradviz.errors import WrongTypeError
from gradviz.record.backend import Guard

__all__ = ["batches_per_call", "make_guard", "on_batches", "refuse"]


def refuse(target: object, wrt: object) -> None:
    """Raise for a target or a `wrt` of PyTorch's that cannot be watched."""
    if is_module(target):
        raise WrongTypeError(
            f"A {type(target).__name__} is a module, which has no loss: pass the function that runs one training "
            "step, from the forward pass to optimizer.step(), or the trainer that trains it."
        )
    parts = wrt.values() if isinstance(wrt, Mapping) else wrt if isinstance(wrt, list | tuple) else [wrt]
    if any(issubclass(type(part), torch.Tensor | torch.nn.Module | torch.optim.Optimizer) for part in parts):
        wrt_leaves(wrt)


def make_guard(wrt: object, names: Callable[[], Mapping[str, object]]) -> Guard:
    return TorchGuard(wrt, names)


def batches_per_call(model: Any) -> int:
    return int(model.steps_per_execution)


def on_batches(train_function: Callable[[Any], Any], model: Any) -> Callable[[Any], Any]:
    return lambda batch: train_function([batch])
