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
from gradviz.record.cpython.heap import instances_of
from gradviz.record.eager.local_names import names_on_stack
from gradviz.record.source.names import named_objects, unique_name


def is_paddles(wrt: object) -> bool:
    """Whether it is, or holds, a tensor or a model of Paddle's."""
    if isinstance(wrt, Mapping | list | tuple):
        return any(map(is_paddles, wrt.values() if isinstance(wrt, Mapping) else wrt))
    return is_tensor(wrt) or is_layer(wrt) or issubclass(type(wrt), paddle.Model)


class Inventory:
    """What the step's names lead to ("in sight"), and the models of a graph's other leaves."""

    def __init__(self, wrt: object, names: Callable[[], Mapping[str, object]]) -> None:
        self.optimizers: dict[int, Any] = {}
        self.buffers: list[Any] = []  # of every model in sight, since a forward pass may change them
        self.models: list[tuple[str, Any]] = []
        self.parameters: dict[str, Any] = {}  # of the models that are trained
        self.held: set[int] = set()  # the ids of the optimizers' parameters
        self._leaves: list[Any] | None = None
        self._wrt = wrt
        self._names = names
        self._asked = {id(leaf): (name, leaf) for name, leaf, _ in wrt_leaves(wrt)} if is_paddles(wrt) else {}
        self._plain: dict[int, tuple[str, Any]] = {}  # tensors in sight
        self._hidden: list[tuple[str, Any]] = []  # models that no name leads to
        self._trained: set[int] = set()  # the ids of the leaves that a pass has reached or an optimizer updated
        self._have_stepped: set[int] = set()  # the ids of optimizers
        self._has_searched = False

    def look_around(self, local_names: Iterable[Mapping[str, object]] = ()) -> None:
        """Find the optimizers, models and tensors in sight."""
        objects: list[tuple[str, Any]] = list(named_objects([self._names(), *local_names]))
        objects += [(name, found.network) for name, found in objects if issubclass(type(found), paddle.Model)]
        self.optimizers |= {id(found): found for _, found in objects if is_optimizer(found)}
        self._plain = {id(found): (name, found) for name, found in reversed(objects) if is_tensor(found)}
        self.models = models_among([*objects, *self._hidden])
        held = (t for _, model in self.models for t in (*model.buffers(), *model.parameters()) if is_tensor(t))
        weights = {id(p) for _, model in self.models for _, p in named_weights(model)}
        self.buffers = list({id(tensor): tensor for tensor in held if id(tensor) not in weights}.values())
        self._leaves = None

    def expect_new_models(self) -> None:
        """Allow another search of the heap, after code that may have made a model."""
        self._has_searched = False

    def leaves(self) -> list[Any]:
        """All that an update may change."""
        if self._leaves is None:
            held = [p for optimizer in self.optimizers.values() for p in internals.optimizer_parameters(optimizer)]
            owned = (p for _, model in self.models for p in model.parameters())
            plain = (tensor for _, tensor in (*self._plain.values(), *self._asked.values()) if not tensor.stop_gradient)
            self._leaves = list({id(t): t for t in (*held, *owned, *plain) if is_tensor(t) and t.is_leaf}.values())
            self.held = _ids(held)
        return self._leaves

    def weights(self) -> list[Any]:
        """The leaves that are no statistics, which Paddle also keeps as parameters."""
        buffers = _ids(self.buffers)
        return [leaf for leaf in self.leaves() if id(leaf) not in buffers]

    def trained(self) -> list[Any]:
        """The leaves that a pass has reached or an optimizer updated."""
        return [leaf for leaf in self.leaves() if id(leaf) in self._trained]

    def untrained(self) -> list[Any]:
        """The models' weights that no pass has reached and no optimizer holds, such as a target network's."""
        weights = (each for each in self.weights() if each.persistable)
        return [each for each in weights if id(each) not in self._trained and id(each) not in self.held]

    def statistics(self) -> list[Any]:
        """The running statistics of normalisation. Other buffers may hold an Inf on purpose, as a mask does."""
        buffers = _ids(self.buffers)
        return [leaf for leaf in self.leaves() if id(leaf) in buffers]

    def awaits_pass(self) -> bool:
        """Say whether a model in sight, which no optimizer holds, has yet to be reached by a pass."""
        loose = (leaf for leaf in self.leaves() if id(leaf) not in self._trained and id(leaf) not in self.held)
        return any(not leaf.stop_gradient for leaf in loose)

    def layer_types(self) -> dict[str, str]:
        """Give the class of the layer that holds each parameter, by the parameter's name."""
        layers = (layer for _, model in self.models for layer in model.sublayers(include_self=True))
        types = {id(p): type(layer).__name__ for layer in layers for p in layer.parameters(include_sublayers=False)}
        return {name: types[id(p)] for name, p in self.parameters.items() if id(p) in types}

    def discover(self, ends: set[int]) -> bool:
        """Look for the owners of a graph's unknown ends. Says whether a new weight was found."""
        before = _ids(self.leaves())
        if self._has_searched or not self._unknown(ends):
            return False
        self._has_searched = True
        names = names_on_stack()
        self.look_around(names)
        if unknown := self._unknown(ends):
            layers = (item for item in instances_of(paddle.nn.Layer) if hasattr(item, "training"))
            owners = (
                m for m in layers if any(is_tensor(p) and internals.node_of(p) in unknown for p in m.parameters())
            )
            self._hidden = [("self", layer) for layer in owners] or self._hidden
            self.look_around(names)
        if new := [pair for pair in self.models if not _ids(pair[1].parameters()) <= before]:
            self._hidden = new  # the names that led to them may be gone at the next look
            self.look_around(names)
        return not _ids(self.leaves()) <= before

    def note_graph(self, ends: set[int]) -> set[int]:
        """Count the leaves at a graph's ends as trained, and return their ids. Other models in sight are left alone."""
        if self._wrt is not None and not self._asked:
            wrt_leaves(self._wrt)  # raises: now that Paddle takes a pass, it cannot be another framework's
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
        self._leaves = None
        known = _ids(self.parameters.values())
        self._note_trained(_ids(p for p in internals.optimizer_parameters(optimizer) if not p.stop_gradient))
        return [parameter for parameter in self.parameters.values() if id(parameter) not in known]

    def is_weight(self, tensor: Tensor) -> bool:
        """Say whether this is a parameter, is in an optimizer or in `wrt`, or if the run trains no parameter."""
        is_named = tensor.persistable or id(tensor) in self._asked or id(tensor) in self.held
        return is_named or not any(leaf.persistable for leaf in self.trained())

    def waiting(self, active: set[int]) -> set[int]:
        """The ids of the parameters of networks that a step left alone, as a critic's step does the generator.

        A network is what one optimizer holds, or else a model that earlier steps have trained by hand, or the part of
        a model that its optimizer leaves out, such as a target network.
        """
        networks = [_ids(internals.optimizer_parameters(optimizer)) for optimizer in self.optimizers.values()]
        held = set[int]().union(*networks)
        for _, model in self.models:
            weights = list(filter(is_tensor, model.parameters()))
            if not held.isdisjoint(_ids(weights)) and not self._asked:
                networks.append(_ids(weights) - held - self._trained)
            if held.isdisjoint(_ids(weights)) and any(id(p) in self._trained or p.grad is not None for p in weights):
                networks.append(_ids(weights))
        in_turn = [network for network in networks if not network.isdisjoint(active)]
        return set[int]().union(*networks).difference(*in_turn)

    def _note_trained(self, leaves: set[int]) -> None:
        if not leaves <= self._trained:
            self._trained |= leaves
            self._name_parameters()

    def _unknown(self, ends: set[int]) -> set[int]:
        """Pick the ends of a graph that belong to no tensor in sight."""
        plain = (tensor for _, tensor in self._plain.values())
        owned = (p for _, model in self.models for p in model.parameters() if is_tensor(p))
        return ends - {internals.node_of(tensor) for tensor in (*plain, *owned)}

    def _name_parameters(self) -> None:
        """Name the parameters as `check` does. With several models, the model's name comes first."""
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
