"""Numbers on their way out to Python or NumPy, and on their way in from there."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gradviz.backends.torch import internals
from gradviz.backends.torch.forward import arguments
from gradviz.backends.torch.forward.calls import tensors_in
from gradviz.backends.torch.forward.memory import Live, Memories
from gradviz.backends.torch.forward.values import Values
from gradviz.backends.torch.log_types import TorchStep, TorchValue
from gradviz.record.log import Value
from gradviz.record.run import Run
from gradviz.record.source.names import named_objects
from gradviz.trace.roles import Role
from gradviz.trace.source import Stack

_SHARES_MEMORY = frozenset({".numpy()", "np.asarray", "dlpack"})
_FROM_HOST = frozenset({"tensor", "as_tensor", "asarray", "new_tensor", "scalar_tensor"})


class Host:
    def __init__(self, run: Run, values: Values, memories: Memories) -> None:
        self._run = run
        self._values = values
        self._memories = memories

    def note_exit(self, op: str, tensor: Tensor, value: TorchValue, stack: Stack) -> None:
        if op in _SHARES_MEMORY:
            self._memories.before_unseen_writes(value.live.memory)
        if value.derived:
            step = self._values.add(op, Role.EXIT, [value], stack)
            live = Live(tensor, value.live.memory)
            is_copied = op in _SHARES_MEMORY and not value.is_gone
            live.data = value.live.elements() if is_copied else tensor.detach().clone()
            live.requires_grad = False
            step.outputs.append(Value(step, live, True, on_host=True))
            if self._values.older_than_exits is None:
                self._values.older_than_exits = self._tensors_in_sight()

    def is_operand(self, number: Any) -> bool:
        """Say whether a number deserves a node: it may explain a zero or an Inf, or have come out of the graph."""
        if isinstance(number, np.ndarray):
            return number.dtype.kind in "fiu"
        if isinstance(number, float | np.floating):
            has_exits = self._values.older_than_exits is not None
            is_special = number == 0 or not math.isfinite(number)
            return is_special or (has_exits and not arguments.is_literal(number))
        return False

    def value_of(self, number: Any, stack: Stack) -> TorchValue:
        with internals.unseen():
            tensor = torch.tensor(np.array(number), device="cpu")
            tensor = tensor if tensor.ndim or torch.finfo().max < abs(number) < math.inf else tensor.float()
        self._memories.of_result(tensor)
        is_computed = type(number) is float and not arguments.is_literal(number)
        return self._values.leaf(tensor, Role.CONSTANT, stack, np.float64(number) if is_computed else number)

    def note_origin(self, step: TorchStep, args: Sequence[Any]) -> None:
        """Note the Python object from which a step without inputs made its tensor."""
        if args and step.op in _FROM_HOST:
            step.origin = args[1] if step.op == "new_tensor" else args[0]
            step.outputs[0].derived = self._values.older_than_exits is not None

    def _tensors_in_sight(self) -> set[int]:
        namespaces = [self._run.target.names(), *(frame.f_locals for frame in self._run.stacks.user_frames())]
        found = [item for _, item in named_objects(namespaces)]
        modules = {inner for item in found if issubclass(type(item), torch.nn.Module) for inner in item.modules()}  # type: ignore[attr-defined]
        held = tensors_in([vars(module) for module in modules])
        return {id(item) for item in (*found, *held) if issubclass(type(item), torch.Tensor)}
