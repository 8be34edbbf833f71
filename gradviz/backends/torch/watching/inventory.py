"""Finding the models, optimizers and tensors that a training step may change, without a hook on modules or ops."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from gradviz.backends.torch import internals
from gradviz.backends.torch.forward import keras_hooks
from gradviz.backends.torch.forward.modules import is_module
from gradviz.backends.torch.forward.updates import parameters_of
from gradviz.backends.torch.shard_internals import note_copies, shard_of
from gradviz.backends.torch.watching.hooks import keras_on_torch
from gradviz.backends.torch.watching.internals import keras_global_seeds
from gradviz.record.cpython.heap import instances_of
from gradviz.record.eager.local_names import names_on_stack
from gradviz.record.source.names import named_objects

_SCHEDULER = torch.optim.lr_scheduler.LRScheduler
_OWNERS = (torch.nn.Module, torch.optim.Optimizer, _SCHEDULER)
_STATISTICS = ("running_mean", "running_var")
_MOST_SEARCHES = 4  # of the heap in a row; a training step that always makes new parameters must not always cause one
_STEPS_FOR_A_SEARCH = 50  # so many earn another


class Inventory:
    """The objects that the step's names lead to ("in sight"), and those that a search of the heap finds.

    The search also finds models that have nothing to do with the step. So its results are `unconfirmed` until a
    training step has run and shown which of them it uses.
    """

    def __init__(self, names: Callable[[], Mapping[str, object]]) -> None:
        self.names: dict[int, str] = {}  # of the models and tensors in sight, by id
        self.models: list[Any] = []  # those in sight first, and of them the largest
        self.modules: list[Any] = []  # all that the models consist of, Keras's layers apart
        self.keras_models: list[Any] = []
        self.optimizers: dict[int, Any] = {}
        self.schedulers: list[Any] = []
        self.generators: list[Any] = []
        self.tensors: dict[int, Any] = {}  # in sight, and in no model
        self.unconfirmed: set[int] = set()  # the ids of what only the search of the heap found
        self.is_stale = True  # `refresh` must run before the next training step
        self._is_functional = False  # each step trains new tensors under the old names
        self._get_names = names
        self._out_of_sight: list[Any] = []
        self._owners: dict[int, Any] = {}  # a model, by the id of its parameter
        self._is_search_due = True
        self._searches_left = float(_MOST_SEARCHES)
        self._loose: WeakValueDictionary[int, Any] = WeakValueDictionary()  # parameters that no model was found for
        self._local_names: list[Mapping[str, object]] = []  # of the functions in which the running step made a model

    def refresh(self) -> None:
        """Look through the step's names again, and search the heap if that is due."""
        in_sight = self._look_around()
        if self._is_search_due and self._searches_left >= 1:
            self._is_search_due = False
            self._searches_left -= 1
            known = set(map(id, (*in_sight, *self._out_of_sight))) - self.unconfirmed
            self._out_of_sight = instances_of(*_OWNERS)
            self.unconfirmed = set(map(id, self._out_of_sight)) - known
        found = list({id(each): each for each in (*in_sight, *self._out_of_sight)}.values())
        self.optimizers = {id(each): each for each in found if isinstance(each, torch.optim.Optimizer)}
        self.schedulers = [each for each in found if isinstance(each, _SCHEDULER) and hasattr(each, "optimizer")]
        self._take_models([each for each in found if is_module(each) and hasattr(each, "training")])
        self.is_stale = self._is_functional

    def owner_of(self, weight: Tensor) -> Any:
        return self._owners.get(id(weight))

    def expect_changes(self) -> None:
        """Ask for a refresh before the next step, as after a bad one, when the user edits the code."""
        self.is_stale = True

    def note_arguments(self, arguments: Iterable[object]) -> None:
        """Ask for a refresh if the step is handed a model, an optimizer or a scheduler that is not known yet."""
        self.is_stale |= any(issubclass(type(each), _OWNERS) and id(each) not in self.names for each in arguments)

    def discover(self, leaves: Sequence[Tensor], is_first: bool) -> bool:
        """Find the models of a pass's unknown parameters, which the step itself has made. Says whether it has looked.

        Before the run's first pass for weights, any unknown leaf may be a weight that was made meanwhile.
        """
        unknown = self._unknown(leaves)
        if not (unknown and is_first) and not any(isinstance(leaf, torch.nn.Parameter) for leaf in unknown):
            return False
        self._local_names = names_on_stack()
        self.refresh()
        parameters = [leaf for leaf in self._unknown(unknown) if isinstance(leaf, torch.nn.Parameter)]
        if parameters:
            self._is_search_due = True
            self.refresh()
            self._loose.update({id(leaf): leaf for leaf in self._unknown(parameters)})
        return True

    def note_trained(self, weights: Iterable[Tensor]) -> None:
        """Ask for a refresh before every step if one of these weights is unknown, and is no parameter."""
        self._searches_left = min(self._searches_left + 1 / _STEPS_FOR_A_SEARCH, _MOST_SEARCHES)
        if not all(isinstance(weight, torch.nn.Parameter) for weight in self._unknown(weights)):
            self.is_stale = self._is_functional = True

    def end_step(self) -> None:
        """Let go of the variables of the step's functions."""
        self.is_stale |= bool(self._local_names)
        self._local_names = []

    def note_optimizer(self, optimizer: Any) -> bool:
        """Add an optimizer that the step has used, and say whether it is new."""
        if is_new := id(optimizer) not in self.optimizers:
            self.optimizers[id(optimizer)] = optimizer
            self._out_of_sight.append(optimizer)
        return is_new

    def drop_unrelated(self, touched: Collection[int]) -> None:
        """Forget the unconfirmed objects that hold none of the `touched` tensors, which the step trained or changed."""
        owners = (*self.models, *self.optimizers.values(), *self.schedulers)
        hidden = (each for each in owners if id(each) not in self.names)
        self._out_of_sight = [each for each in hidden if id(each) not in self.unconfirmed or _holds(each, touched)]
        self.unconfirmed = set()
        self.refresh()

    def parameters(self) -> list[Any]:
        """List the parameters that the models hold now, leaving out those of unconfirmed models."""
        tables = (
            getattr(each, internals.MODULE_TABLES[0]) for each in self.modules if id(each) not in self.unconfirmed
        )
        weights = [shard_of(weight) for table in tables if table for weight in table.values() if weight is not None]
        for model in self.keras_models:
            if id(model) not in self.unconfirmed:
                weights += map(keras_hooks.as_tensor, model.trainable_variables)
        return weights

    def buffers(self) -> Iterator[Any]:
        """Yield what a forward pass may change: normalisation statistics, and Keras's seeds and metrics."""
        for module in self.modules:
            yield from getattr(module, internals.MODULE_TABLES[1]).values()
        for model in self.keras_models:
            frozen = {id(tensor) for _, tensor in keras_hooks.named_weights(model)}
            tensors = map(keras_hooks.as_tensor, (*model.non_trainable_variables, *model.metrics_variables))
            yield from (tensor for tensor in tensors if id(tensor) not in frozen)
        if keras_on_torch() is not None:
            yield from map(keras_hooks.as_tensor, keras_global_seeds())

    def statistics(self) -> list[Any]:
        """List the running statistics of normalisation. Other buffers may hold an Inf on purpose, as a mask does."""
        tables = (
            getattr(each, internals.MODULE_TABLES[1]) for each in self.modules if id(each) not in self.unconfirmed
        )
        return [table[name] for table in tables if table for name in _STATISTICS if table.get(name) is not None]

    def _unknown(self, tensors: Iterable[Tensor]) -> list[Tensor]:
        owned, named, loose = self._owners, self.tensors, self._loose
        return [each for each in tensors if id(each) not in owned and id(each) not in named and id(each) not in loose]

    def _look_around(self) -> list[Any]:
        """Note the names, tensors and generators in sight, and return the modules, optimizers and schedulers."""
        self.names = {}
        self.tensors = {}
        self.generators = []
        owners = []
        for name, found in named_objects([self._get_names(), *self._local_names]):
            if (tensor := keras_hooks.as_tensor(found)) is not None:
                self.names.setdefault(id(tensor), name)
                if tensor.grad_fn is None:
                    self.tensors[id(tensor)] = tensor
            elif issubclass(type(found), torch.Generator):
                self.generators.append(found)
            elif issubclass(type(found), _OWNERS):
                owners.append(found)
                if self.names.get(id(found), "self") == "self":
                    self.names[id(found)] = name
        return owners

    def _take_models(self, found: list[Any]) -> None:
        """Pick the models among these modules: those that have a name, and those that are part of no other."""
        inner = {id(part) for module in found for part in _children(module)}
        parts = {id(model): _parts(model) for model in found if id(model) in self.names or id(model) not in inner}
        self.models = [model for model in found if id(model) in parts]
        self.models.sort(key=lambda model: (id(model) not in self.names, -len(parts[id(model)])))
        if self.unconfirmed:
            self.unconfirmed -= {
                id(part) for key, each in parts.items() if key not in self.unconfirmed for part in each
            }
        everything = {id(part): part for each in parts.values() for part in each}.values()
        self.modules = [part for part in everything if not keras_hooks.is_layer(part)]
        self.keras_models = [part for part in everything if keras_hooks.is_layer(part)]
        self.generators += [
            each for module in self.modules for each in vars(module).values() if type(each) is torch.Generator
        ]
        note_copies(self.modules)
        self._owners = {id(weight): model for model in reversed(self.models) for weight in _tensors_of(model)}
        self.tensors = {key: tensor for key, tensor in self.tensors.items() if key not in self._owners}


def _children(module: Any) -> list[Any]:
    if keras_hooks.is_layer(module):
        return [*internals.keras_sublayers(module)[1:], *module.children()] if hasattr(module, "built") else []
    return list(module.children())


def _parts(model: Any) -> list[Any]:
    """List a model and the modules inside it.

    A Keras layer is not opened, since it lists its inner variables itself.
    """
    parts = {}
    todo = [model]
    while todo:
        part = todo.pop()
        if id(part) not in parts:
            parts[id(part)] = part
            if not keras_hooks.is_layer(part):
                todo += part.children()
    return list(parts.values())


def _tensors_of(owner: Any) -> Iterable[Any]:
    if keras_hooks.is_layer(owner):
        return map(keras_hooks.as_tensor, owner.variables)
    if is_module(owner):
        return *map(shard_of, owner.parameters()), *owner.buffers()
    optimizer = getattr(owner, "optimizer", owner) if isinstance(owner, _SCHEDULER) else owner
    return parameters_of(optimizer) if hasattr(optimizer, "param_groups") else ()


def _holds(owner: Any, weights: Collection[int]) -> bool:
    return any(id(weight) in weights for weight in _tensors_of(owner))
