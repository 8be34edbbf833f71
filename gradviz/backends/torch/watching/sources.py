"""What a backward pass will give a gradient, and with which other workers. It is found before the pass runs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from gradviz.backends.torch.internals import layers_of
from gradviz.backends.torch.watching import graph
from gradviz.backends.torch.watching.inventory import Inventory
from gradviz.backends.torch.watching.naming import models_of
from gradviz.backends.torch.watching.replicas import Reductions, Workers
from gradviz.backends.torch.watching.shards import MeshWorkers, Shards
from gradviz.backends.torch.watching.undo import Backup
from gradviz.backends.torch.watching.weights import Weights


class Sources:
    """Looks ahead of each pass of one training step, and takes in the models that this brings to light."""

    def __init__(
        self, is_sampled: bool, inventory: Inventory, backup: Backup, weights: Weights, team: Workers | None
    ) -> None:
        self.team = team
        self.matrices: list[graph.Matrix] = []  # that the graphs of a sampled step invert or factor
        self.reductions = Reductions(inventory.modules)
        self.shards = Shards(inventory.modules, backup)
        self._is_sampled = is_sampled
        self._inventory = inventory
        self._backup = backup
        self._weights = weights

    def of_pass(self, roots: Sequence[Tensor], inputs: Sequence[Tensor]) -> list[Any]:
        """List the tensors that the pass will give a gradient: its `inputs`, or else its graph's leaves.

        A routine step does not walk the graph if its leaves have been the weights of the optimizers.
        """
        if not inputs and self.team is None and self._backup.precautions.is_routine and self._weights.usual:
            return self._weights.usual
        nodes = list(graph.nodes_behind(root.grad_fn for root in roots)) if self._is_sampled or not inputs else []
        if self._is_sampled:
            self.matrices += graph.matrices_among(nodes)
        if inputs:
            return self._taken_in([layers_of(tensor)[-1] for tensor in inputs])
        leaves = graph.leaves_among(reversed(nodes))  # roughly in the order of the forward pass
        leaves = self._taken_in([*leaves, *(root for root in roots if root.grad_fn is None and root.requires_grad)])
        if graph.hides_leaves(nodes):
            models = models_of(leaves, self._inventory)
            related = self.shards.parameters_for([weight for model in models for weight in model.parameters()])
            leaves = list({id(each): each for each in (*leaves, *related) if each.requires_grad}.values())
        self._weights.note_leaves(leaves)
        return leaves

    def join_team(self, sources: Sequence[Tensor]) -> list[Any]:
        """List the DistributedDataParallel wrappers that hold these tensors.

        The first one's workers become the team, or else those over which the tensors are sharded.
        """
        wrappers = self.reductions.wrappers_of(sources)
        if self.team is None:
            self.team = Workers.of_wrapper(wrappers[0]) if wrappers else MeshWorkers.of(sources)
        return wrappers

    def _taken_in(self, leaves: list[Tensor]) -> list[Tensor]:
        """Give the user's parameters for these leaves, and save the models of those that the step itself has made."""
        if self._inventory.discover(self.shards.parameters_for(leaves), self._backup.precautions.is_first):
            self._weights.begin()
            self._backup.keep_new()
            self.reductions = Reductions(self._inventory.modules)
            self.shards = Shards(self._inventory.modules, self._backup)
        return self.shards.parameters_for(leaves)
