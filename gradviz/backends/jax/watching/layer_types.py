"""The class of the layer that holds each parameter, found by following its path through the models in sight."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Mapping
from typing import Any

from gradviz.backends.jax.forward.places import is_jax_module


def layer_types(paths: Iterable[str], things: Iterable[object]) -> dict[str, str]:
    """Give the class for each path that leads somewhere in one of the things, or in a tuple of them."""
    found = [part for thing in things for part in (thing if type(thing) is tuple else [thing])]
    models = [each for each in found if is_jax_module(each)]
    keras_model: Any = getattr(sys.modules.get("keras"), "Model", ())
    layers = (layer for each in found if issubclass(type(each), keras_model) for layer in _keras_layers(each))
    of_keras = {variable.path: type(layer).__name__ for layer in layers for variable in layer.trainable_variables}
    types = {path: of_keras.get(path) or next(filter(None, (_holder(m, path) for m in models)), "") for path in paths}
    return {path: name for path, name in types.items() if name}


def _keras_layers(layer: Any) -> list[Any]:
    """List a model and its layers, outer ones first."""
    return list(layer._flatten_layers())


def _holder(model: object, path: str) -> str:
    """Name the class of the last module on the path. Empty if the model has no such path."""
    node: Any = model
    name = ""
    for part in path.split("/"):
        if is_jax_module(node) and not hasattr(node, "__len__"):
            name = type(node).__name__
        try:
            node = (
                node[part] if isinstance(node, Mapping) else node[int(part)] if part.isdigit() else getattr(node, part)
            )
        except (LookupError, AttributeError, TypeError):
            return ""
    return name
