"""Which tensors a watched run trains, and their norms by name."""

from __future__ import annotations

from collections.abc import Container, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from gradviz.backends.torch.forward.modules import named_parameters
from gradviz.backends.torch.forward.updates import parameters_of
from gradviz.backends.torch.parameters import wrt_leaves
from gradviz.backends.torch.watching.graph import Matrix, leaves_among, nodes_behind
from gradviz.backends.torch.watching.inventory import Inventory
from gradviz.backends.torch.watching.naming import labels_of, layer_types_of, models_of
from gradviz.backends.torch.watching.norms import Pairs
from gradviz.record.readings import Reading, matrix_at


class Weights:
    """What the steps so far have shown of the weights: which are in an optimizer, and which a pass has reached."""

    def __init__(self, wrt: object, inventory: Inventory) -> None:
        self._wrt = wrt
        self._inventory = inventory
        self._held: dict[int, Any] = {}  # by the optimizers that the steps have used
        self._models: dict[int, Any] = {}  # those that any step has trained
        self._reached: set[int] = set()  # since the last sample
        self.usual: list[Tensor] = []  # the optimizers' weights, if the last graph that was walked had no other leaves
        self.has_known_ones = False  # some pass has been for a known weight

    @cached_property
    def _chosen(self) -> dict[int, tuple[str | None, Any]] | None:
        """Map the ids of the tensors in `wrt` to their names and themselves.

        Read late: `wrt` may be another framework's.
        """
        return None if self._wrt is None else {id(leaf): (name, leaf) for name, leaf, _ in wrt_leaves(self._wrt)}

    def begin(self) -> None:
        """Catch up with a refreshed inventory, in which a model or an optimizer may have been replaced."""
        inventory = self._inventory
        self.usual = []
        self._models = {id(model): model for model in inventory.models if id(model) in self._models}
        usable = (each for each in inventory.optimizers.values() if hasattr(each, "param_groups"))
        self._held = {id(weight): weight for optimizer in usable for weight in parameters_of(optimizer)} | {
            key: weight for key, weight in self._held.items() if inventory.owner_of(weight) is not None
        }

    def expect_others(self) -> None:
        """Have the next graph walked, since its leaves may not be the usual ones."""
        self.usual = []

    def note_held(self, weights: Iterable[Tensor]) -> None:
        self._held |= {id(weight): weight for weight in weights}

    def note_leaves(self, leaves: Sequence[Tensor]) -> None:
        """Note the leaves of a graph, to foresee those of the next."""
        reached = set(map(id, leaves))
        used = (parameters_of(each) for each in self._inventory.optimizers.values() if hasattr(each, "param_groups"))
        usual = {id(each): each for weights in used if not reached.isdisjoint(map(id, weights)) for each in weights}
        self.usual = [each for each in usual.values() if each.requires_grad] if reached <= usual.keys() else []

    def are_held(self, weights: Iterable[Tensor]) -> bool:
        return all(map(self._held.__contains__, map(id, weights)))

    def loose_among(self, norms: Mapping[int, tuple[Any, float]]) -> list[Tensor]:
        """List the weights with a gradient that no optimizer holds."""
        return [norms[key][0] for key in norms.keys() - self._held.keys()]

    def unheld_among(self, weights: Iterable[Tensor], but: Container[int]) -> list[Tensor]:
        """List the weights that no optimizer holds, leaving out those with the ids in `but`."""
        return [each for each in weights if id(each) not in self._held and id(each) not in but]

    def are_aim_of(self, roots: Sequence[Tensor], leaves: Sequence[Tensor]) -> bool:
        """Tell a pass for weights from one for inputs, as in an attack or a gradient penalty.

        Unknown tensors are the weights of a run that has no others, as under `torch.func`.
        """
        if any(map(self.is_known_weight, leaves)):
            self.has_known_ones = True
            return True
        if self.has_known_ones:
            return False
        behind = leaves_among(nodes_behind(root.grad_fn for root in roots))
        return not any(isinstance(leaf, torch.nn.Parameter) for leaf in behind)

    def is_known_weight(self, tensor: Tensor) -> bool:
        """Say whether this is a parameter, is in an optimizer or in `wrt`, or has a name in code without a model."""
        if id(tensor) in self._held or isinstance(tensor, torch.nn.Parameter) or id(tensor) in (self._chosen or ()):
            return True
        return id(tensor) in self._inventory.tensors and all(map(self._is_unconfirmed, self._inventory.models))

    def among(self, leaves: Sequence[Tensor]) -> list[Tensor]:
        """Pick the weights from a pass's leaves. If none is a known weight, they all count."""
        return [leaf for leaf in leaves if self.is_known_weight(leaf)] or list(leaves)

    def counted(self, pairs: Pairs, is_scaled: bool) -> Pairs:
        """Pick the gradients that decide whether the step is bad: those in `wrt`, if it was given.

        Under a loss scaler only an optimizer's weights count. Nothing zeroes the other gradients, so one overflow would
        stay in them for good.
        """
        if self._chosen is not None:
            pairs = [pair for pair in pairs if id(pair[0]) in self._chosen]
        return [pair for pair in pairs if not is_scaled or id(pair[0]) in self._held] or pairs

    def note_reached(self, norms: Mapping[int, tuple[Any, float]]) -> None:
        """Note the weights that a step has given a gradient, and their models."""
        weights = [weight for key, (weight, _) in norms.items() if key not in self._reached]
        self._inventory.note_trained(weights)
        self._models |= {id(model): model for model in models_of(weights, self._inventory)}
        self._reached.update(id(weight) for weight in weights if isinstance(weight, torch.nn.Parameter))

    def describe(
        self,
        reading: Reading,
        norms: Mapping[int, tuple[Any, float]],
        changes: Mapping[int, float],
        matrices: Sequence[Matrix],
    ) -> None:
        """Put the gradient norms, the changes, the layers' types and the condition numbers into the reading, by name.

        A weight that no step has reached since the last sample gets None. One that only other steps train, as a GAN's
        generator may be, is left out, and so is one that the optimizers leave out, as a target network is.
        """
        self._models |= {id(model): model for model in models_of((w for w, _ in norms.values()), self._inventory)}
        models = list(self._models.values())
        chosen = self._chosen
        if chosen is None:
            expected = [weight for model in models for _, weight in named_parameters(model)]
            expected = [weight for weight in expected if id(weight) in self._held or not self._held]
        else:
            expected = [weight for _, weight in chosen.values()]
        unreached = [weight for weight in expected if weight.requires_grad and id(weight) not in self._reached]
        self._reached = set()
        given = {key: name for key, (name, _) in (chosen or {}).items() if name}
        labels = labels_of([*(weight for weight, _ in norms.values()), *unreached], models, self._inventory, given)
        for matrix in sorted(matrices, key=lambda matrix: matrix.condition):
            reading.conditions[_matrix_name(matrix, labels)] = matrix.condition, matrix.dtype
        types = layer_types_of(models)
        reading.norms = {name: norms[key][1] if key in norms else None for key, name in labels.items()}
        reading.changes = {name: changes[key] for key, name in labels.items() if key in changes}
        reading.layer_types = {name: types[key] for key, name in labels.items() if key in types}

    def _is_unconfirmed(self, model: Any) -> bool:
        return id(model) in self._inventory.unconfirmed


def _matrix_name(matrix: Matrix, labels: Mapping[int, str]) -> str:
    label = labels.get(id(matrix.weight))
    if label is not None and matrix.is_weight:
        return f"`{label}`"
    return matrix_at(matrix.op, None, None) + (f" (computed from `{label}`)" if label else "")
