"""The hooks of `watch`: on backward passes, on optimizers and on loss scalers.

They are the same objects at every training step, since new ones would make `torch.compile` compile again.
"""

from __future__ import annotations

import inspect
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial, wraps
from typing import Any, Protocol

import torch
from torch import Tensor

from gradviz.backends.torch.internals import ENGINE, keras_optimizer_base, running_node
from gradviz.backends.torch.subclasses import definers_of
from gradviz.backends.torch.watching import internals
from gradviz.record.cpython.patches import Patches
from gradviz.record.run import is_checking
from gradviz.record.source.names import without_partials

_HOOK_KEY = -1  # PyTorch's own keys count up from 0


class Listener(Protocol):
    """What the hooks call while a training step runs."""

    def run_pass(self, engine: Callable[..., Any], *args: Any, **kwargs: Any) -> Any: ...

    def is_differentiating(self, optimizer: Any) -> bool: ...

    def before_step(self, optimizer: Any) -> None: ...

    def before_keras_apply(self, optimizer: Any, gradients: Sequence[Tensor], variables: Any) -> None: ...

    def after_update(self) -> None: ...

    def before_scaling(self, scaler: Any, loss: Any) -> None: ...

    def before_rescaling(self) -> None: ...


_lock = threading.Lock()
_listeners: dict[int, Listener] = {}  # by thread
_patches = Patches()


def keras_on_torch() -> Any:
    """Return the module `keras` if its import has ended and it runs on PyTorch, else None."""
    keras: Any = sys.modules.get("keras")
    is_there = hasattr(keras, "backend") and hasattr(keras, "optimizers")
    return keras if is_there and keras.backend.backend() == "torch" else None


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    """Send this thread's hook calls to the listener. If one watched step calls another, the inner one gets them."""
    thread = threading.get_ident()
    outer = _listeners.get(thread)
    try:
        with _lock:
            is_first = not _listeners
            _listeners[thread] = listener
            if is_first:
                _install()
        yield
    finally:
        with _lock:
            _listeners.pop(thread, None)
            if outer is not None:
                _listeners[thread] = outer
            if not _listeners:
                _patches.close()


def _install() -> None:
    _patches.replace(*ENGINE, _engine(getattr(*ENGINE)))
    for table, hook in ((internals.BEFORE_UPDATE, _before_step), (internals.AFTER_UPDATE, _after_update)):
        _patches.callback(table.pop, _HOOK_KEY, None)
        table[_HOOK_KEY] = hook
    hooked: list[tuple[Any, str, Callable[..., None], Callable[[], None] | None]] = [
        (scaler, name, hook, None)
        for name, hook in (("scale", _before_scale), ("update", _before_rescale))
        for scaler in definers_of(torch.amp.GradScaler, name)
    ]
    if (keras := keras_on_torch()) is not None:
        scaler = keras.optimizers.LossScaleOptimizer
        hooked.append((keras_optimizer_base(), "apply", _before_apply, _after_update))
        hooked += [(scaler, "apply", _before_apply, None), (scaler, "scale_loss", _before_scale, None)]
    for owner, name, before, after in hooked:
        _patches.replace(owner, name, _between(getattr(owner, name), before, after))


def _listener() -> Listener | None:
    listener = _listeners.get(threading.get_ident())
    return None if listener is None or is_checking() or internals.is_compiling() else listener


def _listener_of_pass(optimizer: Any) -> Listener | None:
    """Find the step inside whose backward pass the optimizer runs. On a device, autograd has a thread of its own."""
    if running_node() is None or internals.is_compiling():
        return None
    return next((listener for listener in list(_listeners.values()) if listener.is_differentiating(optimizer)), None)


@cache
def _engine(original: Callable[..., Any]) -> Callable[..., Any]:
    def run_pass(*args: Any, **kwargs: Any) -> Any:
        listener = _listener()
        return original(*args, **kwargs) if listener is None else listener.run_pass(original, *args, **kwargs)

    return internals.never_compiled(run_pass)


@cache
def _between(
    original: Callable[..., Any], before: Callable[..., None], after: Callable[[], None] | None
) -> Callable[..., Any]:
    """Wrap a method so that it runs between the hooks. `torch.compile` can still compile the method."""

    @wraps(original)
    def method(*args: Any, **kwargs: Any) -> Any:
        before(*args, **kwargs)
        result = original(*args, **kwargs)
        if after is not None:
            after()
        return result

    return method


@internals.never_compiled
def _before_step(optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any] | None:
    """Tell of an update. If the optimizer is given a closure, the gradients are there only when that returns."""
    if (listener := _listener() or _listener_of_pass(optimizer)) is None:
        return None
    tell = partial(listener.before_step, optimizer)
    if callable(kwargs.get("closure")):
        return args, kwargs | {"closure": _followed_by(kwargs["closure"], tell)}
    if len(args) > 1 and inspect.isroutine(without_partials(args[1])):
        return (args[0], _followed_by(args[1], tell), *args[2:]), kwargs
    tell()
    return None


def _followed_by(closure: Callable[..., Any], hook: Callable[[], None]) -> Callable[..., Any]:
    def followed(*args: Any, **kwargs: Any) -> Any:
        loss = closure(*args, **kwargs)
        _tell(hook)
        return loss

    return followed


@internals.never_compiled
def _tell(hook: Callable[[], None]) -> None:
    hook()


@internals.never_compiled
def _before_apply(optimizer: Any, grads: Sequence[Any], trainable_variables: Any = None) -> None:
    if (listener := _listener()) is not None:
        listener.before_keras_apply(optimizer, grads, trainable_variables)


@internals.never_compiled
def _after_update(*_: Any) -> None:
    if (listener := _listener()) is not None:
        listener.after_update()


@internals.never_compiled
def _before_rescale(*_: Any, **__: Any) -> None:
    if (listener := _listener()) is not None:
        listener.before_rescaling()


@internals.never_compiled
def _before_scale(scaler: Any, *args: Any, **kwargs: Any) -> None:
    if (listener := _listener()) is not None:
        listener.before_scaling(scaler, next(iter((*args, *kwargs.values())), None))
