"""The private names of PyTorch and Keras that only `watch` uses."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd.graph import Node
from torch.optim.optimizer import _global_optimizer_post_hooks as AFTER_UPDATE
from torch.optim.optimizer import _global_optimizer_pre_hooks as BEFORE_UPDATE

from gradviz.backends.torch import internals

__all__ = ["AFTER_UPDATE", "BEFORE_UPDATE"]

Function = TypeVar("Function", bound=Callable[..., Any])

# By an autograd node's name: the op, what it saves, and the power of that matrix's condition number.
_MATRIX_NODES = {
    "LinalgDetBackward0": ("det", "A", 1),
    "LinalgSlogdetBackward0": ("slogdet", "A", 1),
    "LinalgInvExBackward0": ("inv", "inverse", 1),
    "LinalgSolveExBackward0": ("solve", "A", 1),
    "LinalgCholeskyExBackward0": ("cholesky", "L", 2),
    "CholeskyBackward0": ("cholesky", "result", 2),
}
REENTRANT_NODE = "CheckpointFunctionBackward"
CAST_NODE = "ToCopyBackward0"


def never_compiled(function: Function) -> Function:
    return torch._disable_dynamo(function)  # type: ignore[no-any-return]


def is_compiling() -> bool:
    """Say whether `torch.compile` is tracing. It takes backward passes of its own, on tensors without elements."""
    return torch._guards.TracingContext.try_get() is not None


@contextmanager
def unobserved() -> Iterator[None]:
    """Give the context for the guard's own tensor ops, which neither autograd nor any mode may see."""
    with internals.unseen(), torch.inference_mode(False), torch.no_grad():
        yield


def norms_of(tensors: list[Tensor]) -> list[Tensor]:
    return list(torch._foreach_norm(tensors)) if tensors else []


def versions_of(tensors: Sequence[Tensor]) -> list[int | None]:
    try:
        return [tensor._version for tensor in tensors]
    except RuntimeError:  # one was made in inference mode
        return list(map(internals.version_of, tensors))


def copy_all(targets: list[Tensor], sources: list[Tensor]) -> None:
    if targets:
        torch._foreach_copy_(targets, sources)


def saved_matrix(node: Node) -> tuple[str, Any, int] | None:
    """Read the matrix that a node has saved, with the op's name and the power of its condition number.

    None for other nodes, and inside a checkpoint, where reading it would run the forward pass again.
    """
    op, name, power = _MATRIX_NODES.get(type(node).__name__, ("", "", 0))
    if not op or getattr(node, f"_raw_saved_{name}").unpack_hook is not None:
        return None
    try:
        return op, getattr(node, f"_saved_{name}"), power
    except RuntimeError:  # freed or overwritten, as the pass itself will say
        return None


def scale_of(scaler: Any) -> Any:
    return scaler._scale


def may_skip(optimizer: Any) -> bool:
    """Say whether this is a fused optimizer under a scaler, which is called even after an overflow and then skips."""
    return bool(getattr(optimizer, "_step_supports_amp_scaling", False)) and hasattr(optimizer, "found_inf")


def keras_own_variables(optimizer: Any) -> list[Any]:
    """List a Keras optimizer's variables, without those of an optimizer that it wraps."""
    return list(optimizer._variables)


def keras_global_seeds() -> list[Any]:
    generator = getattr(internals.keras_state(), "global_seed_generator", None)
    return [] if generator is None else [generator.state]
