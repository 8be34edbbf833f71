"""Building a pass's graph again from the recorded values, with toggles. Of the user's code only rules run."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from gradviz.backends.edits import Edits
from gradviz.backends.log import Holder, Log, Step, Value
from gradviz.backends.torch import internals, shortcut
from gradviz.backends.torch.backward import Observer, edges_of
from gradviz.backends.torch.measure import carries_gradient
from gradviz.errors import WrongStateError
from gradviz.trace.roles import Role
from gradviz.trace.source import short_place

_CUTS = frozenset({Role.EXIT, Role.ASSIGN})


class CannotReplay(WrongStateError):
    def __init__(self, step: Step) -> None:
        place = f" at {short_place(step.stack.source)}" if step.stack.source else ""
        super().__init__(
            f"`{step.op}`{place} cannot be run again by itself (vmap, TorchScript, a tangent, or a graph from before "
            "the check), so toggles cannot be tried here: edit the code and check again."
        )


@dataclass(frozen=True, slots=True)
class InnerPass:
    """Stands in a call for `torch.autograd.grad(..., create_graph=True)`."""

    roots: list[Value]
    seeds: list[Any]
    sources: list[Value]


class _Through(torch.autograd.Function):  # type: ignore[misc]
    """Has the value of its first input, and hands the gradient to the others: as it is, or as zeros."""

    @staticmethod
    def forward(ctx: Any, result: Any, passes: bool, *entries: Any) -> Any:
        ctx.passes, ctx.entries = passes, [entry.detach() for entry in entries]
        return result.clone()

    @staticmethod
    def backward(ctx: Any, upstream: Any) -> Any:
        return None, None, *(upstream if ctx.passes else torch.zeros_like(entry) for entry in ctx.entries)


class Replay:
    """One graph. `failed` steps pass zeros, which lets a pass go on to further faults."""

    def __init__(
        self,
        log: Log,
        observer: Observer,
        edits: Edits,
        hooks: Mapping[Holder, list[Any]],
        *,
        failed: Collection[Step | None] = (),
        lights_cuts: bool = False,
    ) -> None:
        self.tensors: dict[Value, Any] = {}
        self.lit: list[Value] = []  # the results of cuts, which here require a gradient to show what would arrive
        self._log = log
        self._observer = observer
        self._edits = edits
        self._hooks = hooks
        self._failed = failed
        self._lights_cuts = lights_cuts
        self._watched: set[Value] = set()
        self._leaves: dict[Value, Any] = {}

    def build(self, roots: Sequence[Value], watched: Iterable[Value] = ()) -> list[Any]:
        self._watched.update(watched)
        with torch.enable_grad():
            for step in self._steps_behind(roots):
                for value, tensor in zip(step.outputs, self._outputs(step), strict=True):
                    self.tensors[value] = self._finished(value, tensor)
        return [self._tensor(root) for root in roots]

    def reaches(self, roots: Sequence[Value], holders: Iterable[Holder]) -> bool:
        """Whether no cut or toggle keeps any of these out of the graph."""
        steps = set(self._steps_behind(roots))
        return all(any(value.step in steps for value in holder.versions) for holder in holders)

    def source(self, value: Value) -> Any:
        """The tensor to differentiate by, for a holder's version; None if no gradient can get there."""
        tensor = self._leaves.get(value, self.tensors.get(value))
        return tensor if tensor is not None and tensor.requires_grad else None

    def _steps_behind(self, roots: Sequence[Value]) -> list[Step]:
        steps: set[Step] = set()
        todo = list(roots)
        while todo:
            value = todo.pop()
            if value.step not in steps and carries_gradient(value.live.elements()):
                steps.add(value.step)
                todo += self._followed(value.step)
        return sorted(steps, key=lambda step: step.position)

    def _followed(self, step: Step) -> list[Value]:
        """The inputs to which the step can pass a gradient."""
        edits, call = self._edits, step.call
        if (ends := edits.bridge(step, self._log)) is not None:
            return [ends[0]]
        if step.role is Role.STOP:
            return step.inputs if step.key in edits.release else []
        if edits.stops(step) or step.role in _CUTS or step.link is not None or not step.tapes:
            return []
        if call is not None and isinstance(call.function, InnerPass):
            self._watched.update(call.function.sources)
            return [*step.inputs, *call.function.roots]
        if call is None and step.outputs[0].holder is not None:
            return []
        if call is not None and call.function is None:
            return []
        return [value for value in step.inputs if value.step.rule is not step]

    def _outputs(self, step: Step) -> list[Any]:
        recorded = [_recorded(value) for value in step.outputs]
        followed = [tensor for value in self._followed(step) if (tensor := self._tensor(value)).requires_grad]
        if not followed:
            return recorded
        if step in self._failed:
            return [_Through.apply(each, False, *followed) if carries_gradient(each) else each for each in recorded]
        first_node, ends = internals.next_node_number(), self._edits.bridge(step, self._log)
        inputs = _each_its_own([self._tensor(value) for value in step.inputs])
        if ends is not None:
            entry = inputs[step.inputs.index(ends[0])] if ends[0] in step.inputs else followed[0]
            outputs = [
                _Through.apply(t, True, entry) if v is ends[1] else t
                for v, t in zip(step.outputs, recorded, strict=True)
            ]
        elif step.role is Role.STOP:
            outputs = [inputs[0].clone()]
        elif step.call is None:
            raise CannotReplay(step)
        elif isinstance(step.call.function, InnerPass):
            outputs = self._inner_gradients(step.call.function, recorded)
        else:
            outputs = shortcut.outputs_of(step, step.call, inputs)
            given = set(map(id, inputs))
            outputs = [output.clone() if id(output) in given else output for output in outputs]
        self._observer.attach(step, edges_of(enumerate(inputs)), zip(step.outputs, outputs, strict=True), first_node)
        return outputs

    def _inner_gradients(self, inner: InnerPass, recorded: list[Any]) -> list[Any]:
        pairs = [
            (t, seed)
            for root, seed in zip(inner.roots, inner.seeds, strict=True)
            if (t := self._tensor(root)).requires_grad
        ]
        sources = [self.source(value) for value in inner.sources]
        wanted = [source for source in sources if source is not None]
        if not pairs or not wanted:
            return [torch.zeros_like(each) for each in recorded]
        roots, seeds = zip(*pairs, strict=True)
        found = iter(torch.autograd.grad(roots, wanted, seeds, create_graph=True, materialize_grads=True))
        return [
            torch.zeros_like(t) if source is None else next(found) for source, t in zip(sources, recorded, strict=True)
        ]

    def _finished(self, value: Value, tensor: Any) -> Any:
        holder, live = value.holder, value.live
        if not tensor.requires_grad and carries_gradient(tensor):
            if value in self._watched or (holder is not None and live.requires_grad):
                tensor = self._leaves[value] = self._leaf(value, tensor)
            elif self._lights_cuts and holder is None and value.step.inputs and not self._followed(value.step):
                self.lit.append(value)
                tensor = self._leaves[value] = tensor.detach().requires_grad_()
                return tensor
        return tensor.detach() if self._edits.stops(value.step) else tensor

    def _leaf(self, value: Value, tensor: Any) -> Any:
        """While the run goes on, the user's own leaf, so that its `.grad` is filled."""
        live = value.live
        if (
            live.tensor is not None
            and live.epoch == live.memory.epoch
            and live.tensor.is_leaf
            and live.tensor.requires_grad
        ):
            return live.tensor
        leaf = tensor.detach().requires_grad_()
        for hook in self._hooks.get(value.holder, ()) if value.holder is not None else ():
            leaf.register_hook(hook)
        return leaf

    def _tensor(self, value: Value) -> Any:
        return self.tensors[value] if value in self.tensors else _recorded(value)


def _recorded(value: Value) -> Any:
    data = value.live.elements()
    return data.clone() if data.is_inference() else data


def _each_its_own(tensors: list[Any]) -> list[Any]:
    met: set[int] = set()
    for slot, tensor in enumerate(tensors):
        if id(tensor) in met and tensor.requires_grad:
            tensors[slot] = tensor.clone()
        met.add(id(tensor))
    return tensors
