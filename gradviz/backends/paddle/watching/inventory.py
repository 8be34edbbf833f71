"""The models, parameters and optimizers that a step works on, and their names."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import paddle

from gradviz.backends.paddle import internals
from gradviz.backends.paddle.forward.layers import is_layer, models_among, named_weights
from gradviz.backends.paddle.forward.updates import is_optimizer
from gradviz.backends.paddle.internals import Tensor
from gradviz.backends.paddle.measure import is_tensor
from gradviz.backends.paddle.parameters import wrt_leaves
from gradviz.record.cpython.heap import all_objects
from gradviz.record.source.names import named_objects, unique_name


def is_paddles(wrt: object) -> bool:
    """Whether it is, or holds, a tensor or a model of Paddle's."""
    if isinstance(wrt, Mapping | list | tuple):
        return any(map(is_paddles, wrt.values() if isinstance(wrt, Mapping) else wrt))
    return is_tensor(wrt) or is_layer(wrt) or issubclass(type(wrt), paddle.Model)


class Inventory:
    def __init__(self, wrt: object, names: Callable[[], Mapping[str, object]]) -> None:
        self.optimizers: dict[int, Any] = {}
        self.buffers: list[Any] = []  # of every model in sight, since a forward pass may change them
        self.models: list[tuple[str, Any]] = []
        self.parameters: dict[str, Any] = {}  # of the models that are trained
        self._wrt = wrt
        self._names = names
        self._asked = {id(leaf): (name, leaf) for name, leaf, _ in wrt_leaves(wrt)} if is_paddles(wrt) else {}
        self._plain: dict[int, tuple[str, Any]] = {}  # tensors in sight
        self._hidden: list[tuple[str, Any]] = []  # models that no name leads to
        self._trained: set[int] = set()  # the ids of the leaves that a pass has reached or an optimizer updated
        self._have_stepped: set[int] = set()  # the ids of optimizers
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

    def note_graph(self, roots: Iterable[Tensor]) -> set[int]:
        """Count the leaves behind the roots as trained, and return their ids. Other models in sight are left alone."""
        if self._wrt is not None and not self._asked:
            wrt_leaves(self._wrt)  # raises: now that Paddle takes a pass, it cannot be another framework's
        ends = set(internals.ends_of_graph(roots))
        if not self._trained:
            self.look_around()
        owned = {internals.node_of(p) for _, model in self.models for p in model.parameters() if is_tensor(p)}
        if not self._has_searched and not ends <= owned | {internals.node_of(t) for _, t in self._plain.values()}:
            self._search(ends - owned)
        reached = {id(leaf) for leaf in self.leaves() if internals.node_of(leaf) in ends}
        self._note_trained(reached)
        return reached

    def note_optimizer(self, optimizer: Any) -> list[Any]:
        """Count an optimizer's parameters as trained, before its update.

        Returns those that are watched only from now on.
        """
        if id(optimizer) in self._have_stepped:
            return []
        self._have_stepped.add(id(optimizer))
        self.optimizers[id(optimizer)] = optimizer
        known = _ids(self.parameters.values())
        self._note_trained(_ids(p for p in internals.optimizer_parameters(optimizer) if not p.stop_gradient))
        return [parameter for parameter in self.parameters.values() if id(parameter) not in known]

    def is_weight(self, tensor: Tensor) -> bool:
        """Say whether this is a parameter, is in an optimizer or in `wrt`, or is a leaf in code without a model."""
        held = (p for optimizer in self.optimizers.values() for p in internals.optimizer_parameters(optimizer))
        return tensor.persistable or id(tensor) in self._asked or not self.models or id(tensor) in _ids(held)

    def waiting(self, active: set[int]) -> set[int]:
        """The ids of the parameters of networks that a step left alone, as a critic's step does the generator.

        A network is what one optimizer holds, or else a model that earlier steps have trained by hand.
        """
        networks = [_ids(internals.optimizer_parameters(optimizer)) for optimizer in self.optimizers.values()]
        held = set[int]().union(*networks)
        for _, model in self.models:
            weights = list(filter(is_tensor, model.parameters()))
            if held.isdisjoint(_ids(weights)) and any(id(p) in self._trained or p.grad is not None for p in weights):
                networks.append(_ids(weights))
        in_turn = [network for network in networks if not network.isdisjoint(active)]
        return set[int]().union(*networks).difference(*in_turn)

    def _note_trained(self, leaves: set[int]) -> None:
        if not leaves <= self._trained:
            self._trained |= leaves
            self._name_parameters()

    def _search(self, ends: set[int]) -> None:
        self._has_searched = True
        layers = (item for item in all_objects() if is_layer(item) and hasattr(item, "training"))
        owners = (m for m in layers if any(is_tensor(p) and internals.node_of(p) in ends for p in m.parameters()))
        self._hidden = [("self", layer) for layer in owners]
        self.look_around()

    def _name_parameters(self) -> None:
        found: dict[int, tuple[str, str, Any]] = {}  # by id: the model's name, the path, and the tensor
        for name, model in self.models:
            weights = [(path, p) for path, p in named_weights(model) if id(p) not in found]
            if any(id(p) in self._trained or id(p) in self._asked for _, p in weights):
                found |= {id(p): (name, path, p) for path, p in weights}
        has_prefix = len({name for name, _, _ in found.values()}) > 1
        names = {key: (f"{name}.{path}" if has_prefix else path, p) for key, (name, path, p) in found.items()}
        for leaf in self.leaves():
            if id(leaf) in self._trained or id(leaf) in self._asked:
                names.setdefault(id(leaf), self._plain.get(id(leaf), (leaf.name, leaf)))
        self.parameters = {}
        for key, (name, tensor) in names.items():
            if key in self._asked or not self._asked:
                given = self._asked[key][0] if self._asked else None
                self.parameters[unique_name(given or name, self.parameters, {})] = tensor


def _ids(tensors: Iterable[Tensor]) -> set[int]:
    return set(map(id, tensors))
