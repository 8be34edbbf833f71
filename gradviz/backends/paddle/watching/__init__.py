"""`watch` for Paddle's dynamic mode."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import paddle

from gradviz.backends.paddle.forward.layers import is_layer
from gradviz.backends.paddle.parameters import wrt_leaves
from gradviz.backends.paddle.watching.guard import PaddleGuard
from gradviz.backends.paddle.watching.inventory import is_paddles
from gradviz.errors import WrongTypeError
from gradviz.record.backend import Guard
from gradviz.record.source.names import names_seen_by

__all__ = ["make_guard", "refuse"]


def refuse(target: object, wrt: object) -> None:
    """Raise for a target or a `wrt` of Paddle's that cannot be watched."""
    if is_layer(target):
        raise WrongTypeError(
            f"A {type(target).__name__} is a layer, which has no loss: pass the function that runs one training "
            "step, from the forward pass to optimizer.step()."
        )
    seen = names_seen_by(target).values()
    if not paddle.in_dynamic_mode() and any(issubclass(type(item), paddle.static.Executor) for item in seen):
        raise WrongTypeError(
            "A static program's Executor loop is not watched: call check(loss, inputs=feed) on the failing feed."
        )
    if is_paddles(wrt):
        wrt_leaves(wrt)


def make_guard(wrt: object, names: Callable[[], Mapping[str, object]]) -> Guard:
    return PaddleGuard(wrt, names)
