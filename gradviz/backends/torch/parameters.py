"""Deciding which tensors are the parameters, what to call them, and which of them each pass must reach."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from gradviz.backends.log import Holder, PassRecord, ancestry
from gradviz.backends.names import flatten_wrt, named_objects, unique_name
from gradviz.backends.torch import keras_support
from gradviz.backends.torch.errors import dtype_name
from gradviz.backends.torch.modules import Modules, Place, is_module, named_parameters
from gradviz.backends.torch.training import Training, parameters_of
from gradviz.backends.torch.values import EARLIER, Values
from gradviz.errors import WrongValueError
from gradviz.trace.model import Weight
from gradviz.trace.roles import Role

Leaves = list[tuple[str | None, Any, bool]]
_WORD = re.compile(r"[A-Za-z_]\w*")


def wrt_leaves(wrt: object) -> Leaves:
    leaves = flatten_wrt(wrt, _members)
    if not leaves:
        raise WrongValueError("wrt holds no parameter: pass the model or its tensors, or leave wrt out.")
    return leaves


def _members(item: object) -> list[tuple[str, object]] | None:
    if (tensor := keras_support.as_tensor(item)) is not None:
        return [("", tensor)]
    return list(named_parameters(item)) if is_module(item) else None


class Naming:
    """What the modules and the user's namespaces say about the tensors of one run."""

    def __init__(
        self, values: Values, modules: Modules, training: Training, namespaces: Sequence[Mapping[str, object]]
    ) -> None:
        self._values = values
        self._log = values.log
        self._modules = modules
        self._training = training
        self._names: dict[int, str] = {}  # by the object's id
        self._optimizers: list[Any] = []
        self._places: dict[int, Place] = {}  # by the tensor's id
        self._taken: dict[str, Weight] = {}
        self._counts: dict[str, int] = {}
        models = {id(place.model): (place.model_name, place.model) for place in modules.places.values()}
        self._models_in_sight: list[tuple[str, Any]] = []
        for name, found in named_objects(namespaces):
            if (tensor := keras_support.as_tensor(found)) is not None:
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
        self._needs_prefix = False

    def choose(self, leaves: Leaves | None, records: Sequence[PassRecord]) -> None:
        """Give a `Weight` to each holder that is a parameter."""
        chosen: dict[Holder, tuple[str | None, bool]] = {}
        for name, leaf, by_itself in leaves or ():
            holder = self._values.holder_of(leaf)
            chosen.setdefault(holder, (name, by_itself or _is_trainable(holder)))
        if leaves is None:
            chosen = dict.fromkeys(self._found(records), (None, False))
        self._needs_prefix = len({id(p.model) for h in chosen if (p := self._places.get(id(h.live)))}) > 1
        for holder, (name, named) in chosen.items():
            if self._training.heirs.get(holder) not in chosen:
                self._weigh(holder, name, named)
        for heir, first in self._training.heirs.items():
            heir.weight = heir.weight or first.weight
        self._assign_networks()

    def sort_plain_tensors(self) -> None:
        """A plain tensor that requires a gradient is a weight, unless the code treats it as an input."""
        updated = {holder for update in self._log.updates for holder in update.holders}
        plain = [holder for holder in self._log.holders if not holder.is_variable and _is_trainable(holder)]
        inputs = {holder for holder in plain if holder not in updated and self._is_used_as_input(holder)}
        if any(holder.is_variable for holder in self._log.holders):
            inputs |= self._made_for_one_step(plain) - updated - self._training.heirs.keys()
        has_others = any(_is_trainable(holder) and holder not in inputs for holder in self._log.holders)
        for holder in plain:
            holder.is_variable = holder not in inputs or not (has_others or _is_rewrapped(holder))

    def assign_sources(self) -> None:
        """`backward` names no sources. They are the parameters of the optimizer that it is for."""
        training = self._training
        trainable = [holder for holder in self._log.holders if holder.weight is not None and holder.weight.trainable]
        for record in training.accumulating:
            if not record.sources:
                record.sources = [
                    holder for holder in dict.fromkeys(self._meant_by(record, trainable)) if holder.weight
                ]
                record.sources = record.sources or trainable

    def label_leaves(self) -> None:
        for step in self._log.steps:
            if step.role in (Role.STATE, Role.INPUT) and step.origin is None:
                key = id(step.outputs[0].live.tensor)
                step.label = self._name(key) or ""
                if key in self._places:
                    step.op, step.role = step.op if step.outputs[0].holder else "Buffer", Role.STATE

    def aliases(self) -> dict[Holder, set[str]]:
        """The words by which source code may refer to each parameter, or to a module that owns it."""
        aliases: dict[Holder, set[str]] = {}
        for holder in self._log.holders:
            if holder.weight is not None:
                place = self._places.get(id(holder.live))
                names = [self._names.get(id(holder.live), "").partition("[")[0], place.model_name if place else ""]
                aliases[holder] = {words[-1] for name in names if (words := _WORD.findall(name))}
                aliases[holder].update(_WORD.findall(place.path)[-2:-1] or _WORD.findall(place.path) if place else ())
        for name, model in self._models_in_sight:
            for _, parameter in named_parameters(model) if name != "self" else ():
                if (owned := self._values.holders.get(id(parameter))) is not None and owned in aliases:
                    aliases[owned].add(_WORD.findall(name.partition("[")[0])[-1])
        return aliases

    def _found(self, records: Sequence[PassRecord]) -> list[Holder]:
        """Those of the modules that were called, the trainable ones that were read, and the sources of passes."""
        values = self._values
        owned = [values.holder_of(parameter) for parameter in self._modules.parameters.values()]
        own_weights = (module for key, module in self._modules.called.items() if key not in self._modules.lent)
        for module in own_weights:  # a lazy module has made its own by now
            late = (values.holder_of(parameter) for _, parameter in named_parameters(module))
            owned += [holder for holder in late if not _is_rewrapped(holder)]
        read = {value.holder for step in self._log.steps if step.role is not Role.STOP for value in step.inputs}
        if any(holder not in read for holder in self._log.holders):  # only a stop read it
            read.update(value.holder for value in ancestry(root for record in records for root in record.roots))
        asked = {holder for record in records for holder in record.sources}
        asked.update(holder for update in self._log.updates for holder in update.holders if holder in read)
        others = (
            holder
            for holder in self._log.holders
            if holder in asked
            or (holder in read and holder.is_variable and _is_trainable(holder) and not _is_rewrapped(holder))
        )
        inspected = [
            holder for holder in self._log.holders if id(holder.live) in self._training.inspected and holder.versions
        ]
        return [*owned, *others, *inspected]

    def _is_used_as_input(self, holder: Holder) -> bool:
        key = id(holder.live)
        return holder.is_source or key in self._training.inspected or key in self._modules.fed or _is_rewrapped(holder)

    def _made_for_one_step(self, plain: list[Holder]) -> set[Holder]:
        """Such as `h0 = torch.zeros(n, requires_grad=True)`. A weight is made once, where the model is."""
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

    def _meant_by(self, record: PassRecord, trainable: list[Holder]) -> list[Holder]:
        training = self._training
        if by_hand := training.by_hand.get(record):
            # A hand-written loop skips parameters without a gradient, so it stands for their whole model.
            models = {id(self._model_of(holder)) for holder in by_hand}
            is_current = record.gradients.of_sources.__contains__
            kin = [
                h
                for h in trainable
                if id(self._model_of(h)) in models and h.is_variable and (h not in training.heirs or is_current(h))
            ]
            return [*training.for_optimizer.get(record, ()), *by_hand, *kin]
        if record in training.for_optimizer:
            return training.for_optimizer[record]
        optimizers = training.prepared[record] or ([] if self._log.updates else self._optimizers)
        held = {id(parameter) for optimizer in optimizers for parameter in parameters_of(optimizer)}
        reached = [holder for holder in record.gradients.of_sources if self._log.updates or not holder.is_variable]
        is_for_inputs = bool(reached) and not training.prepared[record] and bool(self._log.updates)
        return reached if is_for_inputs else [holder for holder in trainable if id(holder.live) in held]

    def _assign_networks(self) -> None:
        """A parameter that no update touches looks meant only as part of a whole other network."""
        updated = {holder for update in self._log.updates for holder in update.holders if holder.weight is not None}
        used = self._training.optimizers
        idle = {id(p) for each in self._optimizers if id(each) not in used for p in parameters_of(each)}
        in_use = {id(parameter) for each in used.values() for parameter in parameters_of(each)}
        is_whole: dict[int, bool] = {}
        for holder in self._log.holders if updated else ():
            key, place = id(holder.live), self._places.get(id(holder.live))
            if holder.weight is None or (key in in_use and holder not in updated):
                continue
            if key in idle and key not in in_use:
                holder.weight.network = (
                    f"{place.model_name}.{place.path.partition('.')[0]}" if place else holder.weight.name
                )
            elif place is not None:
                if id(place.model) not in is_whole:
                    layers = {
                        re.split(r"[./]\w+$", path)[0]
                        for path, _ in named_parameters(place.model)
                        if "." in path or "/" in path
                    }
                    is_whole[id(place.model)] = len(layers) > 1 or not place.model.training
                holder.weight.network = place.model_name if is_whole[id(place.model)] else None

    def _model_of(self, holder: Holder) -> Any:
        place = self._places.get(id(holder.live))
        return None if place is None else place.model

    def _name(self, key: int) -> str | None:
        place = self._places.get(key)
        if place is None:
            return self._names.get(key)
        has_prefix = self._needs_prefix and not keras_support.is_layer(place.model)
        return f"{place.model_name}.{place.path}" if has_prefix else place.path

    def _weigh(self, holder: Holder, name: str | None, named: bool) -> None:
        tensor = holder.live
        heirs = (heir for heir, first in self._training.heirs.items() if first is holder)
        name = name or next(filter(None, (self._name(id(each.live)) for each in (holder, *heirs))), None)
        name = name or ("parameter" if isinstance(tensor, torch.nn.Parameter) else "tensor")
        known = self._taken.get(name)
        if known is not None and not named and not known.is_variable and known.shape == tuple(tensor.shape):
            holder.weight = known  # the same name in a later iteration
            return
        name = unique_name(name, self._taken, self._counts)
        is_trainable = _is_trainable(holder) or not isinstance(tensor, torch.nn.Parameter)
        holder.weight = self._taken[name] = Weight(
            name, tuple(tensor.shape), dtype_name(tensor), is_trainable, named, holder.is_variable
        )


def _is_trainable(holder: Holder) -> bool:
    """At any time: a GAN's step may freeze each network while the other one trains."""
    if not holder.versions:
        return bool(holder.live.requires_grad)
    return any(value.live.requires_grad for value in holder.versions)


def _is_rewrapped(holder: Holder) -> bool:
    """Whether the run made this leaf out of other parameters."""
    inputs = holder.versions[0].step.inputs if holder.versions and holder.versions[0].step.label != EARLIER else []
    return any(value.holder is not None and value.holder is not holder for value in ancestry(inputs))
