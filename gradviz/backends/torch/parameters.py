"""PyTorch's share of deciding which tensors are the parameters, and which of them each pass must reach."""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from gradviz.backends.torch.errors import dtype_name
from gradviz.backends.torch.forward import keras_hooks
from gradviz.backends.torch.forward.modules import Modules, is_module, named_parameters
from gradviz.backends.torch.forward.updates import UpdateHooks, parameters_of
from gradviz.backends.torch.forward.values import Values
from gradviz.backends.torch.log_types import TorchHolder, TorchPass
from gradviz.backends.torch.vocabulary import EARLIER
from gradviz.record.eager.modules import Place
from gradviz.record.eager.parameters import Naming, parameters_in
from gradviz.record.source.names import WORD, Leaves, named_objects
from gradviz.trace.roles import Role


def wrt_leaves(wrt: object) -> Leaves:
    return parameters_in(wrt, _members)


def _members(item: object) -> list[tuple[str, object]] | None:
    if (tensor := keras_hooks.as_tensor(item)) is not None:
        return [("", tensor)]
    return list(named_parameters(item)) if is_module(item) else None


def _pyro_names() -> dict[int, str]:
    """Read the names in Pyro's store of parameters, by the id of the unconstrained tensor, which is what trains."""
    get_store = getattr(sys.modules.get("pyro"), "get_param_store", None)
    pairs = get_store().named_parameters() if get_store else ()
    return {id(tensor): name.replace("$$$", ".") for name, tensor in pairs}  # `pyro.module` joins with "$$$"


class TorchNaming(Naming):
    _values: Values
    _training: UpdateHooks

    def __init__(
        self, values: Values, modules: Modules, training: UpdateHooks, namespaces: Sequence[Mapping[str, object]]
    ) -> None:
        super().__init__(values, training, modules.fed)
        self._modules = modules
        self._pyro_names = _pyro_names()
        models = {id(place.model): (place.model_name, place.model) for place in modules.places.values()}
        for name, found in named_objects(namespaces):
            if (tensor := keras_hooks.as_tensor(found)) is not None:
                self._names.setdefault(id(tensor), name)
            elif is_module(found):
                self._models_in_sight.append((name, found))
            elif issubclass(type(found), torch.optim.Optimizer):
                self._optimizers.append(found)
        whole = [
            (name, model, list(named_parameters(model))) for name, model in (*models.values(), *self._models_in_sight)
        ]
        for name, model, parameters in sorted(whole, key=lambda each: -len(each[2])):  # `model[:2]` is only a part
            for path, tensor in (*parameters, *model.named_buffers()):
                self._places.setdefault(id(tensor), Place(model, name, path))

    def sort_plain_tensors(self) -> None:
        """Decide which plain tensors that require a gradient are weights: those that are not used as inputs."""
        updated = {holder for update in self._log.updates for holder in update.holders}
        plain = [holder for holder in self._log.holders if not holder.is_variable and self._is_trainable(holder)]
        inputs = {holder for holder in plain if holder not in updated and self._is_used_as_input(holder)}
        if any(holder.is_variable for holder in self._log.holders):
            inputs |= self._made_for_one_step(plain) - updated - self._training.originals.keys()
        has_others = any(self._is_trainable(holder) and holder not in inputs for holder in self._log.holders)
        for holder in plain:
            holder.is_variable = holder not in inputs or not (has_others or self._is_rewrapped(holder))

    def label_leaves(self) -> None:
        roles = (Role.STATE, Role.INPUT)
        for step in self._log.steps:
            if not step.inputs and step.role in roles and step.origin is None:
                key = id(step.outputs[0].live.original())
                step.label = self._name(key) or ""
                if key in self._places:
                    step.role = Role.STATE
                    if step.outputs[0].holder is None:
                        step.op = "Buffer"

    def _weights_of(self, model: Any) -> Iterable[tuple[str, Any]]:
        return named_parameters(model)

    def _layers_of(self, model: Any) -> Iterable[tuple[str, Any]]:
        return list(model.named_modules())

    def _parameters_of(self, optimizer: Any) -> Iterable[Any]:
        return parameters_of(optimizer)

    def _is_trainable(self, holder: TorchHolder) -> bool:
        if not holder.versions:
            return bool(holder.live.requires_grad)
        return any(value.live.requires_grad for value in holder.versions)

    def _is_rewrapped(self, holder: TorchHolder) -> bool:
        is_from_before = bool(holder.versions) and holder.versions[0].step.label == EARLIER
        return not is_from_before and super()._is_rewrapped(holder)

    def _aliases(self) -> dict[TorchHolder, set[str]]:
        aliases = super()._aliases()
        for holder, words in aliases.items():
            if (place := self._places.get(id(holder.live))) is not None:
                words.update(WORD.findall(place.model_name)[-1:])
        return aliases

    def _owned(self) -> list[TorchHolder]:
        values = self._values
        owned = [values.holder_of(parameter) for parameter in self._modules.parameters.values()]
        own_weights = (module for key, module in self._modules.called.items() if key not in self._modules.lent)
        for module in own_weights:  # a lazy module has made its own by now
            late = (values.holder_of(parameter) for _, parameter in named_parameters(module))
            owned += [holder for holder in late if not self._is_rewrapped(holder)]
        return owned

    def _weigh_all(self, chosen: dict[TorchHolder, tuple[str | None, bool]]) -> None:
        originals = self._training.originals
        for holder, (given, named) in chosen.items():
            if originals.get(holder) not in chosen:
                is_parameter = isinstance(holder.live, torch.nn.Parameter)
                copies = (holder, *(later for later, first in originals.items() if first is holder))
                name = given or next(filter(None, (self._name(id(each.live)) for each in copies)), None)
                name = name or ("parameter" if is_parameter else "tensor")
                self._weigh(
                    holder, name, dtype_name(holder.live), self._is_trainable(holder) or not is_parameter, named
                )
        for later, first in originals.items():
            later.weight = later.weight or first.weight

    def _may_be_in_a_network(self) -> Iterable[TorchHolder]:
        updated = {holder for update in self._log.updates for holder in update.holders if holder.weight is not None}
        in_use = self._held_by(self._training.optimizers.values())
        return [h for h in self._log.holders if h in updated or id(h.live) not in in_use] if updated else ()

    def _assign_sources(self, trainable: list[TorchHolder]) -> None:
        for record in self._training.accumulating:
            if not record.sources:
                meant = dict.fromkeys(self._meant_by(record, trainable))
                record.sources = [holder for holder in meant if holder.weight] or trainable

    def _made_for_one_step(self, plain: list[TorchHolder]) -> set[TorchHolder]:
        """Pick the tensors that each training step makes anew, such as `h0 = torch.zeros(n, requires_grad=True)`.

        A weight, in contrast, is made once, where the model is made.
        """
        made_by = self._values.made_by
        makes_the_model = any(holder.is_variable for holder in made_by)
        steps = {holder: made_by[holder] for holder in plain if holder in made_by}
        times = Counter(step.stack for step in steps.values())
        is_looped = len(self._log.passes) > 1
        return {
            holder
            for holder, step in steps.items()
            if not makes_the_model or step.scope is not None or (is_looped and times[step.stack] > 1)
        }

    def _meant_by(self, record: TorchPass, trainable: list[TorchHolder]) -> list[TorchHolder]:
        """List the parameters that a call of `backward` was for, going by the updates and optimizers around it."""
        training = self._training
        current = (h for h in trainable if h not in training.originals or h in record.gradients.of_sources)
        if (updated := self._updated_after(record, current)) is not None:
            return updated
        held = self._held_by(training.prepared[record] or ([] if self._log.updates else self._optimizers))
        reached = [holder for holder in record.gradients.of_sources if self._log.updates or not holder.is_variable]
        is_for_inputs = bool(reached) and not training.prepared[record] and bool(self._log.updates)
        return reached if is_for_inputs else [holder for holder in trainable if id(holder.live) in held]

    def _name(self, key: int) -> str | None:
        if key in self._pyro_names:
            return self._pyro_names[key]
        place = self._places.get(key)
        if place is None:
            return self._names.get(key)
        has_prefix = self._needs_prefix and not keras_hooks.is_layer(place.model)
        return f"{place.model_name}.{place.path}" if has_prefix else place.path
