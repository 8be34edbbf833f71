"""Paddle's share of deciding which tensors are the parameters, and which of them each pass must reach."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import paddle

from gradviz.backends.paddle import internals
from gradviz.backends.paddle.forward.boundaries import Boundary
from gradviz.backends.paddle.forward.layers import Layers, is_layer, models_among, named_weights
from gradviz.backends.paddle.forward.updates import UpdateHooks, is_optimizer
from gradviz.backends.paddle.forward.values import Values
from gradviz.backends.paddle.internals import Tensor
from gradviz.backends.paddle.log_types import LiveHolder, LivePass, LiveStep
from gradviz.backends.paddle.measure import dtype_name, is_symbolic, is_tensor
from gradviz.record.eager.modules import Place
from gradviz.record.eager.parameters import Naming, parameters_in
from gradviz.record.source.frames import Stacks
from gradviz.record.source.freezes import guess_flag_line
from gradviz.record.source.names import Leaves, named_objects
from gradviz.trace.roles import Role
from gradviz.trace.source import Stack


def wrt_leaves(wrt: object) -> Leaves:
    return parameters_in(wrt, _members)


def _members(item: Any) -> list[tuple[str, object]] | None:
    if is_tensor(item) or is_symbolic(item):
        return [("", item)]
    item = item.network if issubclass(type(item), paddle.Model) else item
    return list(named_weights(item)) if is_layer(item) else None


class PaddleNaming(Naming):
    def __init__(
        self, values: Values, layers: Layers, updates: UpdateHooks, namespaces: Sequence[Mapping[str, object]]
    ) -> None:
        super().__init__(values, updates, layers.fed)
        self._flags = values.flags
        self._layers = layers
        objects = list(named_objects(namespaces))
        self._names = {id(found): name for name, found in reversed(objects) if is_tensor(found)}
        self._optimizers = [found for _, found in objects if is_optimizer(found)]
        self._models_in_sight = models_among(objects)
        called = {id(place.model): (place.model_name, place.model) for place in layers.places.values()}
        for name, model in (*called.values(), *self._models_in_sight):
            for path, tensor in (*model.named_parameters(), *model.named_buffers()):
                self._places.setdefault(id(tensor), Place(model, name, path))

    def sort_plain_tensors(self) -> None:
        """Count each plain tensor with `stop_gradient=False` as a weight, unless the code treats it as an input."""
        updated = {holder for update in self._log.updates for holder in update.holders}
        trainable = [holder for holder in self._log.holders if self._is_trainable(holder)]
        inputs = {h for h in trainable if not h.is_variable and h not in updated and self._is_used_as_input(h)}
        has_other_weights = len(inputs) < len(trainable)  # else the inputs are all there is to differentiate by
        for holder in trainable:
            is_input = holder in inputs and (has_other_weights or self._is_rewrapped(holder))
            holder.is_variable = not is_input

    def label_leaves(self) -> None:
        for step in self._log.steps:
            if step.role in (Role.STATE, Role.INPUT) and step.origin is None:
                tensor = step.outputs[0].live.original()
                step.label = self._name(tensor) or ""
                step.role = Role.STATE if id(tensor) in self._places else step.role

    def guess_flag_lines(self, stacks: Stacks) -> dict[LiveStep, Stack]:
        """Guess, from the tensors' names, the lines that set `stop_gradient` before the run."""
        lines = {}
        for step in self._log.steps:
            if step.op == "stop_gradient" and isinstance(step.origin, Boundary) and step.origin.stack is None:
                name = self._names.get(id(step.outputs[0].live.original()))
                if name and (line := guess_flag_line([name], "stop_gradient", True, stacks)) is not None:
                    lines[step] = line
        return lines

    def _weights_of(self, model: Any) -> Iterable[tuple[str, Any]]:
        return named_weights(model)

    def _layers_of(self, model: Any) -> Iterable[tuple[str, Any]]:
        return list(model.named_sublayers(include_self=True))

    def _parameters_of(self, optimizer: Any) -> Iterable[Any]:
        return internals.optimizer_parameters(optimizer)

    def _is_trainable(self, holder: LiveHolder) -> bool:
        if not holder.live.stop_gradient:
            return True
        was_followed = any(record.gradients.of_sources.get(holder) is not None for record in self._log.passes)
        is_flagged = id(holder.live) in self._flags
        return was_followed or (not is_flagged and any(value.live.requires_grad for value in holder.versions))

    def _owned(self) -> list[LiveHolder]:
        owned = [self._values.holder_of(p) for layer in self._layers.called.values() for _, p in named_weights(layer)]
        return [holder for holder in owned if not self._is_rewrapped(holder)]

    def _weigh_all(self, chosen: dict[LiveHolder, tuple[str | None, bool]]) -> None:
        for holder, (given, named) in chosen.items():
            tensor = holder.live
            name = given or self._name(tensor) or (tensor.name if internals.is_parameter(tensor) else "tensor")
            # A flag that the run set on a parameter in `wrt` is a boundary with a line, which says more than "frozen".
            trains = self._is_trainable(holder) or not internals.is_parameter(tensor)
            trains |= named and id(tensor) in self._flags
            self._weigh(holder, name, dtype_name(tensor), trains, named)

    def _may_be_in_a_network(self) -> Iterable[LiveHolder]:
        return self._log.holders if any(update.holders for update in self._log.updates) else ()

    def _assign_sources(self, trainable: list[LiveHolder]) -> None:
        # The code read the `.grad` of an input that can have none.
        awaited = [h for h in trainable if id(h.live) in self._training.inspected and not self._is_trainable(h)]
        for record in self._training.accumulating:
            meant = [holder for holder in self._meant_by(record, trainable) if holder.weight] or trainable
            record.sources = list(dict.fromkeys([*meant, *awaited]))

    def _meant_by(self, record: LivePass, trainable: list[LiveHolder]) -> list[LiveHolder]:
        if (updated := self._updated_after(record, trainable)) is not None:
            return updated
        if self._log.updates:  # a pass beside the training, such as an attack's
            return list(record.gradients.of_sources)
        held = self._held_by(self._optimizers)
        return [holder for holder in trainable if id(holder.live) in held]

    def _name(self, tensor: Tensor) -> str | None:
        place = self._places.get(id(tensor))
        if place is None:
            return self._names.get(id(tensor))
        return place.full_name if self._needs_prefix else place.path
