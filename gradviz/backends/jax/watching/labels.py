"""What the taps say about the values that they send."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax

# For each norm: what the code calls the pytree, the leaf's path, and its shape.
Sources = tuple[tuple[str, str, tuple[int, ...]], ...]


@dataclass(frozen=True)
class Label:
    """Says what an array is. It leaves a compiled call as part of the result's structure."""

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_pytree_node(cls, lambda label: ((), label), lambda label, _: label)


@dataclass(frozen=True)
class Norms(Label):
    """The numbers of a pass."""

    function: str
    sources: Sources
    is_scaled: bool  # by a dynamic loss scaler


@dataclass(frozen=True)
class Applied(Label):
    """Whether `optax.apply_if_finite` let the update through."""


@dataclass(frozen=True)
class Scale(Label):
    """The factor of Keras's dynamic loss scaler."""


@dataclass(frozen=True)
class Accumulates(Label):
    """Not zero if `optax.MultiSteps` keeps the gradient for a later update."""


@dataclass(frozen=True)
class Waits(Label):
    """A Keras optimizer accumulates gradients, so most steps move no weight."""


@dataclass(frozen=True)
class Matrix(Label):
    name: str


@dataclass(frozen=True)
class Places(Label):
    """Where a pass's weights are among the leaves of a call's arguments, and its loss among those of the result."""

    label: Norms
    weights: tuple[int | None, ...]
    loss: int | None

    def origin(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> Origin:
        """Give the pass as the caller sees it."""
        weights = [None if position is None else inputs[position] for position in self.weights]
        return Origin(self.label, weights, None if self.loss is None else outputs[self.loss])


class Origin(NamedTuple):
    """A pass with the very objects that are its weights and its loss. None stands for one that is out of reach."""

    label: Norms
    weights: Sequence[Any]
    loss: Any

    def places(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> Places:
        """Find the objects in the function that is being traced."""
        among_inputs = {id(leaf): position for position, leaf in enumerate(inputs)}
        loss = next((position for position, leaf in enumerate(outputs) if leaf is self.loss), None)
        return Places(self.label, tuple(among_inputs.get(id(weight)) for weight in self.weights), loss)


def allows_skip(label: Label) -> bool:
    """Say whether it shows that an update may be left out after a bad gradient."""
    return isinstance(label, Applied | Scale) or (isinstance(label, Norms) and label.is_scaled)
