"""Modules as scopes, and what the user calls them and their parameters."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.modules import module as module_hooks

from gradviz.backends.torch import internals
from gradviz.backends.torch.forward import keras_hooks
from gradviz.backends.torch.forward.calls import tensors_in
from gradviz.backends.torch.forward.capture import Capture
from gradviz.backends.torch.shard_internals import WRAPPED_CHILD, shard_of
from gradviz.record.cpython.patches import Patches
from gradviz.record.eager.modules import Place
from gradviz.record.source.names import named_objects
from gradviz.trace.model import Scope


def is_module(candidate: object) -> bool:
    return issubclass(type(candidate), torch.nn.Module)


def named_parameters(module: Any) -> Iterator[tuple[str, Any]]:
    if keras_hooks.is_layer(module):
        return keras_hooks.named_weights(module)
    pairs = module.named_parameters()
    return (
        (_plain(name), shard_of(p))
        for name, p in pairs
        if isinstance(p, torch.nn.Parameter) and not torch.nn.parameter.is_lazy(p)
    )


def _plain(path: str) -> str:
    return ".".join(part for part in path.split(".") if part not in (internals.COMPILED_CHILD, WRAPPED_CHILD))


class Modules:
    def __init__(self, capture: Capture) -> None:
        self._capture = capture
        self._thread = threading.get_ident()
        self.called: dict[int, Any] = {}  # the outermost ones
        self.parameters: dict[int, Any] = {}  # theirs, when they were first called
        self.lent: set[int] = set()  # the ids of those that `functional_call` ran with other weights
        self.fed: set[int] = set()  # the ids of the tensors that were handed to them
        self.places: dict[int, Place] = {}  # by the module's id
        self._running: list[tuple[Any, Scope | None]] = []

    def install(self, patches: Patches) -> None:
        patches.callback(module_hooks.register_module_forward_pre_hook(self._enter).remove)
        patches.callback(module_hooks.register_module_forward_hook(self._leave, always_call=True).remove)
        # A compiled module warns of global hooks.
        patches.replace(*internals.HAS_GLOBAL_HOOKS, lambda: False)

    def note_called(self, module: Any) -> None:
        if id(module) not in self.called:
            self.called[id(module)] = module
            with internals.unseen():
                if not all(isinstance(parameter, torch.nn.Parameter) for parameter in module.parameters()):
                    self.lent.add(id(module))
                self.parameters |= {id(parameter): parameter for _, parameter in named_parameters(module)}
                self._capture.state.keep_module(module)
            self._find(module)

    def _enter(self, module: Any, args: tuple[Any, ...]) -> None:
        if threading.get_ident() != self._thread:
            return
        capture = self._capture
        log = self._capture.log
        if not self._running and capture.here() is not None:
            self.note_called(module)
            self.fed.update(map(id, tensors_in(args)))
        elif id(module) not in self.places and not keras_hooks.is_layer(module) and capture.here() is not None:
            self._find(module)  # one that its caller does not own
        outer = log.scope
        if capture.quiet is None and internals.wrapped_by_compile(module) is None:
            log.scope = Scope(self._name(module), type(module).__name__, outer)
        self._running.append((module, outer))

    def _leave(self, module: Any, args: Any, result: Any) -> None:
        if threading.get_ident() == self._thread and self._running and self._running[-1][0] is module:
            self._capture.log.scope = self._running.pop()[1]

    def _name(self, module: Any) -> str:
        if keras_hooks.is_layer(module):
            return str(module.name)
        place = self.places.get(id(module))
        if place is None:
            return type(module).__name__
        return place.name_within(self.places.get(id(self._running[-1][0])) if self._running else None)

    def _find(self, module: Any) -> None:
        """Look for the largest model in sight that holds the module."""
        if id(module) in self.places or next(module.parameters(), None) is None:
            return
        run = self._capture.run
        namespaces = [run.target.names(), *(frame.f_locals for frame in run.stacks.user_frames())]
        models: dict[int, tuple[str, Any]] = {}
        for name, found in named_objects(namespaces):
            if is_module(found) and models.get(id(found), ("self",))[0] == "self":
                models[id(found)] = name, found
        owners = [pair for pair in models.values() if any(inner is module for inner in pair[1].modules())]
        name, model = max(owners, key=lambda pair: sum(1 for _ in pair[1].modules()), default=("self", module))
        name = type(internals.wrapped_by_compile(model) or model).__name__ if name == "self" else name
        for path, inner in model.named_modules():
            self.places.setdefault(id(inner), Place(model, name, _plain(path)))
