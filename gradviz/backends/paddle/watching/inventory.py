"""The models, parameters and optimizers that a step works on, and their names."""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import paddle

from gradviz.backends.names import named_objects, unique_name
from gradviz.backends.paddle import internals
from gradviz.backends.paddle.elements import is_tensor
from gradviz.backends.paddle.layers import is_layer, models_among, named_weights
from gradviz.backends.paddle.parameters import wrt_leaves
from gradviz.backends.paddle.training import is_optimizer


def is_paddles(wrt: object) -> bool:
    parts = wrt.values() if isinstance(wrt, Mapping) else wrt if isinstance(wrt, list | tuple) else [wrt]
    return any(is_tensor(part) or is_layer(part) for part in parts)


class Inventory:
    def __init__(self, wrt: object, names: Callable[[], Mapping[str, object]]) -> None:
        self.optimizers: dict[int, Any] = {}
        self.buffers: list[Any] = []  # of every model in sight, since a forward pass may change them
        self.models: list[tuple[str, Any]] = []
        self.parameters: dict[str, Any] = {}  # of the models that the passes have reached
        self._names = names
        self._asked = {id(leaf): (name, leaf) for name, leaf, _ in wrt_leaves(wrt)} if is_paddles(wrt) else {}
        self._plain: dict[int, tuple[str, Any]] = {}  # tensors in sight
        self._hidden: list[tuple[str, Any]] = []  # models that no name leads to
        self._reached: set[int] = set()  # the ids of leaves
        self._has_searched = False

    def look_around(self) -> None:
        objects: list[tuple[str, Any]] = list(named_objects([self._names()]))
        objects += [(name, found.network) for name, found in objects if issubclass(type(found), paddle.Model)]
        self.optimizers |= {id(found): found for _, found in objects if is_optimizer(found)}
        self._plain = {id(found): (name, found) for name, found in reversed(objects) if is_tensor(found)}
        self.models = models_among([*objects, *self._hidden])
        held = (t for _, model in self.models for t in (*model.buffers(), *model.parameters()) if is_tensor(t))
        weights = {id(p) for _, model in self.models for _, p in named_weights(model)}
        self.buffers = list({id(tensor): tensor for tensor in held if id(tensor) not in weights}.values())

    def leaves(self) -> list[Any]:
        """All that an update may change."""
        held = (p for optimizer in self.optimizers.values() for p in internals.optimizer_parameters(optimizer))
        owned = (p for _, model in self.models for p in model.parameters())
        plain = (tensor for _, tensor in (*self._plain.values(), *self._asked.values()) if not tensor.stop_gradient)
        return list({id(t): t for t in (*held, *owned, *plain) if is_tensor(t) and t.is_leaf}.values())

    def note_graph(self, roots: Iterable[Any]) -> None:
        """Other models in sight are none of this step's business, whatever their gradients hold."""
        ends = set(internals.ends_of_graph(roots))
        owned = {internals.node_of(p) for _, model in self.models for p in model.parameters() if is_tensor(p)}
        if not self._has_searched and not ends <= owned | {internals.node_of(t) for _, t in self._plain.values()}:
            self._search(ends - owned)
        reached = {id(leaf) for leaf in self.leaves() if internals.node_of(leaf) in ends}
        if not reached <= self._reached:
            self._reached |= reached
            self._name_parameters()

    def _search(self, ends: set[int]) -> None:
        self._has_searched = True
        layers = (item for item in gc.get_objects() if is_layer(item) and hasattr(item, "training"))
        owners = (m for m in layers if any(is_tensor(p) and internals.node_of(p) in ends for p in m.parameters()))
        self._hidden = [("self", layer) for layer in owners]
        self.look_around()

    def _name_parameters(self) -> None:
        found: dict[int, tuple[str, str, Any]] = {}  # by id: the model's name, the path, and the tensor
        for name, model in self.models:
            weights = [(path, p) for path, p in named_weights(model) if id(p) not in found]
            if any(id(p) in self._reached or id(p) in self._asked for _, p in weights):
                found |= {id(p): (name, path, p) for path, p in weights}
        has_prefix = len({name for name, _, _ in found.values()}) > 1
        names = {key: (f"{name}.{path}" if has_prefix else path, p) for key, (name, path, p) in found.items()}
        for leaf in self.leaves():
            if id(leaf) in self._reached or id(leaf) in self._asked:
                names.setdefault(id(leaf), self._plain.get(id(leaf), (leaf.name, leaf)))
        self.parameters = {}
        for key, (name, tensor) in names.items():
            if key in self._asked or not self._asked:
                given = self._asked[key][0] if self._asked else None
                self.parameters[unique_name(given or name, self.parameters, {})] = tensor
