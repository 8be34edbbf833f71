"""Deciding which tensors are the parameters, what to call them, and which of them each pass must reach."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

import paddle

from gradviz.backends.frames import Stacks
from gradviz.backends.log import Holder, PassRecord, ancestry
from gradviz.backends.names import flatten_wrt, named_objects, unique_name
from gradviz.backends.paddle import internals
from gradviz.backends.paddle.elements import Boundary, dtype_name, is_tensor
from gradviz.backends.paddle.flags import flag_line
from gradviz.backends.paddle.layers import Layers, Place, is_layer, models_among, named_weights
from gradviz.backends.paddle.training import Training
from gradviz.backends.paddle.values import Values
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


def _members(item: Any) -> list[tuple[str, object]] | None:
    if issubclass(type(item), paddle.Tensor | paddle.pir.Value):
        return [("", item)]
    item = item.network if issubclass(type(item), paddle.Model) else item
    return list(named_weights(item)) if is_layer(item) else None


class Naming:
    """What the layers and the user's namespaces say about the tensors of one run."""

    def __init__(
        self, values: Values, layers: Layers, training: Training, namespaces: Sequence[Mapping[str, object]]
    ) -> None:
        self._values = values
        self._log = values.log
        self._layers = layers
        self._training = training
        objects = list(named_objects(namespaces))
        self._names = {id(found): name for name, found in reversed(objects) if is_tensor(found)}
        self._optimizers = [found for _, found in objects if issubclass(type(found), paddle.optimizer.Optimizer)]
        self._models_in_sight = models_among(objects)
        self._places: dict[int, Place] = {}  # by the tensor's id
        called = {id(place.model): (place.model_name, place.model) for place in layers.places.values()}
        for name, model in (*called.values(), *self._models_in_sight):
            for path, tensor in (*model.named_parameters(), *model.named_buffers()):
                self._places.setdefault(id(tensor), Place(model, name, path))
        self._needs_prefix = False

    def choose(self, leaves: Leaves | None, records: Sequence[PassRecord]) -> None:
        """Give a `Weight` to each holder that is a parameter."""
        chosen: dict[Holder, tuple[str | None, bool]] = {}
        for name, leaf, by_itself in leaves or ():
            holder = self._values.holder_of(leaf)
            chosen.setdefault(holder, (name, by_itself or self._is_trainable(holder)))
        if leaves is None:
            chosen = dict.fromkeys(self._found(records), (None, False))
        self._needs_prefix = len({id(p.model) for h in chosen if (p := self._places.get(id(h.live)))}) > 1
        taken: dict[str, Weight] = {}
        counts: dict[str, int] = {}
        for holder, (given, named) in chosen.items():
            tensor = holder.live
            name = given or self._name(tensor) or (tensor.name if internals.is_parameter(tensor) else "tensor")
            known = taken.get(name)
            if known is not None and not named and not known.is_variable and known.shape == tuple(tensor.shape):
                holder.weight = known  # the same name in a later iteration
                continue
            name = unique_name(name, taken, counts)
            # A flag that the run set on a parameter in `wrt` is a boundary with a line, which says more than "frozen".
            trains = self._is_trainable(holder) or not internals.is_parameter(tensor)
            trains |= named and id(tensor) in self._values.flags
            weight = Weight(name, tuple(tensor.shape), dtype_name(tensor), trains, named, holder.is_variable)
            holder.weight = taken[name] = weight
        self._assign_networks()

    def sort_plain_tensors(self) -> None:
        """A plain tensor with `stop_gradient=False` is a weight, unless the code treats it as an input."""
        updated = {holder for update in self._log.updates for holder in update.holders}
        trainable = [holder for holder in self._log.holders if self._is_trainable(holder)]
        inputs = {h for h in trainable if not h.is_variable and h not in updated and self._is_used_as_input(h)}
        for holder in trainable:
            holder.is_variable = holder not in inputs or not (len(inputs) < len(trainable) or _is_rewrapped(holder))

    def assign_sources(self) -> None:
        """`backward` names no sources. They are the parameters of the optimizer that it is for."""
        trainable = [holder for holder in self._log.holders if holder.weight is not None and holder.weight.trainable]
        # The code read the `.grad` of an input that can have none.
        awaited = [h for h in trainable if id(h.live) in self._training.inspected and not self._is_trainable(h)]
        for record in self._training.accumulating:
            record.sources = [h for h in dict.fromkeys(self._meant_by(record, trainable)) if h.weight] or trainable
            record.sources = list(dict.fromkeys([*record.sources, *awaited]))

    def label_leaves(self, stacks: Stacks) -> None:
        for step in self._log.steps:
            if step.role in (Role.STATE, Role.INPUT) and step.origin is None:
                tensor = step.outputs[0].live.tensor
                step.label = self._name(tensor) or ""
                step.role = Role.STATE if id(tensor) in self._places else step.role
            elif isinstance(step.origin, Boundary) and step.origin.stack is None and step.op == "stop_gradient":
                step.stack = flag_line(self._names.get(id(step.outputs[0].live.tensor), ""), stacks) or step.stack

    def aliases(self) -> dict[Holder, set[str]]:
        """The words by which source code may refer to each parameter, or to a layer that owns it."""
        aliases = {holder: set[str]() for holder in self._log.holders if holder.weight is not None}
        for holder, words in aliases.items():
            words.update(_WORD.findall(self._names.get(id(holder.live), "").partition("[")[0])[-1:])
            if (place := self._places.get(id(holder.live))) is not None:
                words.update(_WORD.findall(place.path)[-2:-1] or _WORD.findall(place.path))
        for name, model in self._models_in_sight:
            for parameter in model.parameters():
                if (owned := self._values.holders.get(id(parameter))) in aliases:
                    aliases[owned].add(_WORD.findall(name.partition("[")[0])[-1])
        return aliases

    def _is_trainable(self, holder: Holder) -> bool:
        """At any time: a GAN's step may freeze each network while the other one trains."""
        if not holder.live.stop_gradient:
            return True
        was_followed = any(record.gradients.of_sources.get(holder) is not None for record in self._log.passes)
        is_flagged = id(holder.live) in self._values.flags
        return was_followed or (not is_flagged and any(value.live.requires_grad for value in holder.versions))

    def _found(self, records: Sequence[PassRecord]) -> list[Holder]:
        """Those of the layers that were called, the trainable ones that were read, and the sources of passes."""
        owned = [self._values.holder_of(p) for layer in self._layers.called.values() for _, p in named_weights(layer)]
        read = {value.holder for step in self._log.steps if step.role is not Role.STOP for value in step.inputs}
        read.update(value.holder for value in ancestry(root for record in records for root in record.roots))
        asked = {holder for record in records for holder in record.sources}
        asked.update(holder for update in self._log.updates for holder in update.holders if holder in read)
        others = (
            holder
            for holder in self._log.holders
            if holder in asked
            or (id(holder.live) in self._training.inspected and holder.versions)
            or (holder in read and holder.is_variable and self._is_trainable(holder) and not _is_rewrapped(holder))
        )
        return [*(holder for holder in owned if not _is_rewrapped(holder)), *others]

    def _is_used_as_input(self, holder: Holder) -> bool:
        key = id(holder.live)
        return holder.is_source or key in self._training.inspected or key in self._layers.fed or _is_rewrapped(holder)

    def _meant_by(self, record: PassRecord, trainable: list[Holder]) -> list[Holder]:
        training = self._training
        if by_hand := training.by_hand.get(record):
            # A hand-written loop skips parameters without a gradient, so it stands for their whole model.
            models = {id(self._model_of(holder)) for holder in by_hand}
            kin = [holder for holder in trainable if holder.is_variable and id(self._model_of(holder)) in models]
            return [*training.for_optimizer.get(record, ()), *by_hand, *kin]
        if record in training.for_optimizer:
            return training.for_optimizer[record]
        if self._log.updates:  # a pass beside the training, such as an attack's
            return list(record.gradients.of_sources)
        held = {id(p) for optimizer in self._optimizers for p in internals.optimizer_parameters(optimizer)}
        return [holder for holder in trainable if id(holder.live) in held]

    def _assign_networks(self) -> None:
        """A parameter that no update touches looks meant only as part of a whole other network."""
        used = self._training.optimizers
        in_use = {id(p) for each in used.values() for p in internals.optimizer_parameters(each)}
        idle = {
            id(p) for each in self._optimizers if id(each) not in used for p in internals.optimizer_parameters(each)
        }
        is_whole: dict[int, bool] = {}
        for holder in self._log.holders if any(update.holders for update in self._log.updates) else ():
            key, place = id(holder.live), self._places.get(id(holder.live))
            if holder.weight is not None and key in idle and key not in in_use:
                owner = f"{place.model_name}.{place.path.partition('.')[0]}" if place else holder.weight.name
                holder.weight.network = owner
            elif holder.weight is not None and place is not None:
                if id(place.model) not in is_whole:
                    layers = {path.rpartition(".")[0] for path, _ in named_weights(place.model)}
                    is_whole[id(place.model)] = len(layers - {""}) > 1 or not place.model.training
                holder.weight.network = place.model_name if is_whole[id(place.model)] else None

    def _model_of(self, holder: Holder) -> Any:
        place = self._places.get(id(holder.live))
        return None if place is None else place.model

    def _name(self, tensor: Any) -> str | None:
        place = self._places.get(id(tensor))
        if place is None:
            return self._names.get(id(tensor))
        return place.full_name if self._needs_prefix else place.path


def _is_rewrapped(holder: Holder) -> bool:
    """Whether the run made this leaf out of other parameters."""
    inputs = holder.versions[0].step.inputs if holder.versions else []
    return any(value.holder is not None and value.holder is not holder for value in ancestry(inputs))
