"""The private names by which objects of Flax, Optax and Keras are recognised. None of those is imported here."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

from gradviz.backends.jax.internals import behind_argnums, closure_of

MINI_STEP = "mini_step"  # the field in which `optax.MultiSteps` counts the calls since its last update
_NNX = "flax.nnx.variablelib"
# The modules whose `Variable` holds an array that the code may replace, and the attribute that it is in.
VARIABLE_SLOTS = {_NNX: "_raw_value", "keras": "_value"}


def nnx_states(node: object) -> Any:
    """Give the states of a model that an NNX transformation has split. None for anything else."""
    is_split = isinstance(node, getattr(sys.modules.get("flax.nnx.extract"), "NodeStates", ()))
    return getattr(node, "states", None) if is_split else None


def dynamic_loss_scale(function: Any) -> Any:
    """Give the factor, if this is a loss that Flax's `DynamicScale` differentiates. Else None."""
    behind = behind_argnums(function)
    cells = behind and closure_of(behind[0], "DynamicScale.value_and_grad.<locals>.loss_wrapper")
    return cells["self"].cell_contents.scale if cells else None


def is_finite_update(branch: Any) -> bool:
    """Whether this is the branch in which `optax.apply_if_finite` applies an update."""
    return closure_of(branch, "apply_if_finite.<locals>.update.<locals>.do_update") is not None


def multi_steps_accumulates(branches_and_operands: Sequence[Any]) -> Any:
    """Say whether `optax.MultiSteps` keeps the gradient for later, if these are the arguments of its `cond`."""
    update = branches_and_operands[1] if len(branches_and_operands) > 1 else None
    cells = closure_of(update, "MultiSteps.update.<locals>._do_update")
    return branches_and_operands[3].mini_step != cells["k_steps"].cell_contents - 1 if cells else None


def nnx_variable(kind: str = "Variable") -> Any:
    """Give Flax's class of that name. None unless the user has imported it."""
    return getattr(sys.modules.get(_NNX), kind, None)
