"""The derivatives of the commonest ops, in NumPy. For small tensors, autograd's bookkeeping costs many times more."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
import torch

from gradviz.backends.log import Step, Value
from gradviz.backends.torch import internals
from gradviz.backends.torch.shortcut import SMALLEST
from gradviz.trace.stats import Array

Derivative = Callable[..., Array]  # the gradient, the op's result, then its inputs -> one input's share, as broadcast
Rule = Sequence[Derivative]  # one for each input

_ZERO, _ONE = np.float32(0), np.float32(1)
_ELEMENTWISE: dict[str, Rule] = {
    "add": (lambda g, y, a, b: g, lambda g, y, a, b: g),
    "sub": (lambda g, y, a, b: g, lambda g, y, a, b: -g),
    "mul": (lambda g, y, a, b: g * b, lambda g, y, a, b: g * a),
    "neg": (lambda g, y, x: -g,),
    "exp": (lambda g, y, x: g * y,),
    "tanh": (lambda g, y, x: g * (_ONE - y * y),),
    "sigmoid": (lambda g, y, x: g * (_ONE - y) * y,),
    "relu": (lambda g, y, x: np.where(y <= 0, _ZERO, g),),
}
_PRODUCT: Rule = (lambda g, y, a, b: g @ b.T, lambda g, y, a, b: a.T @ g)
_LINEAR: Rule = (lambda g, y, x, w, *b: g @ w, lambda g, y, x, w, *b: g.T @ x, lambda g, y, x, w, b: g)
# By the function itself, since a name could also be that of a reflected operator, or of someone else's op.
RULES: dict[object, Rule] = {
    **{getattr(owner, name): rule for name, rule in _ELEMENTWISE.items() for owner in (torch, torch.Tensor)},
    **{getattr(owner, name): _PRODUCT for name in ("matmul", "mm") for owner in (torch, torch.Tensor)},
    torch.nn.functional.linear: _LINEAR,
}


class SmallOps:
    def __init__(self) -> None:
        self._arrays: dict[Value, Array | None] = {}

    def rule_for(self, step: Step) -> tuple[Rule, list[Array]] | None:
        """With the op's result and inputs. None unless all of them are small, plain float32, and no scalars."""
        call = step.call
        if call is None or not call.is_bare or (rule := RULES.get(call.function)) is None:
            return None
        operands = []
        for value in step.outputs + step.inputs:
            if ((array := value.live.array) is None and (array := self._array(value)) is None) or not array.ndim:
                return None
            operands.append(array)
        if (rule is _PRODUCT or rule is _LINEAR) and not operands[1].ndim == operands[2].ndim == 2:
            return None
        return rule, operands

    def _array(self, value: Value) -> Array | None:
        if value not in self._arrays:
            tensor = value.live.elements()
            is_small = internals.is_plain_float32(tensor) and tensor.numel() <= SMALLEST
            self._arrays[value] = tensor.numpy(force=True) if is_small else None
        return self._arrays[value]


def unbroadcast(gradient: Array, shape: tuple[int, ...]) -> Array:
    added = gradient.ndim - len(shape)
    axes = (*range(added), *(added + axis for axis, size in enumerate(shape) if size == 1))
    return np.sum(gradient, axes).reshape(shape)  # type: ignore[no-any-return]
