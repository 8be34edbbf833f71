"""The names of the weights in the history, which are those that `check` gives them."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from gradviz.backends.torch import internals
from gradviz.backends.torch.forward import keras_hooks
from gradviz.backends.torch.forward.modules import named_parameters
from gradviz.backends.torch.shard_internals import shard_of
from gradviz.backends.torch.watching.inventory import Inventory
from gradviz.record.source.names import unique_name


def models_of(weights: Iterable[Tensor], inventory: Inventory) -> list[Any]:
    owners = (inventory.owner_of(weight) for weight in weights)
    return list({id(owner): owner for owner in owners if owner is not None}.values())


def labels_of(
    weights: Iterable[Tensor], models: list[Any], inventory: Inventory, given: dict[int, str]
) -> dict[int, str]:
    """Give each weight a unique name, keyed by its id. The models' parameters come first, in their own order."""
    wanted = {id(weight): weight for weight in weights}
    names: dict[int, str] = {}
    for model in models:
        prefix = f"{_model_name(model, inventory)}." if len(models) > 1 and not keras_hooks.is_layer(model) else ""
        for path, weight in named_parameters(model):
            if id(weight) in wanted:
                names.setdefault(id(weight), prefix + path)
    for key, weight in wanted.items():
        fallback = "parameter" if isinstance(weight, torch.nn.Parameter) else "tensor"
        names.setdefault(key, inventory.names.get(key, fallback))
    taken: dict[str, int] = {}
    counts: dict[str, int] = {}
    for key, name in names.items():
        taken[unique_name(given.get(key, name), taken, counts)] = key
    return {key: name for name, key in taken.items()}


def layer_types_of(models: Iterable[Any]) -> dict[int, str]:
    """Give the class of the innermost layer that holds each weight, keyed by the weight's id."""
    types: dict[int, str] = {}
    for model in models:
        if keras_hooks.is_layer(model):
            layers = sorted(internals.keras_sublayers(model), key=lambda layer: -len(layer.weights))
            held = ((layer, keras_hooks.as_tensor(weight)) for layer in layers for weight in layer.weights)
        else:
            held = ((layer, shard_of(weight)) for layer in model.modules() for weight in layer.parameters(False))
        types |= {id(weight): type(layer).__name__ for layer, weight in held}
    return types


def _model_name(model: Any, inventory: Inventory) -> str:
    name = inventory.names.get(id(model), "self")
    return type(internals.wrapped_by_compile(model) or model).__name__ if name == "self" else name
