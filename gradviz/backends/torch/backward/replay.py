"""Building a pass's graph again from the recorded values, with toggles. Of the user's code only rules run."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from gradviz.backends.torch import internals
from gradviz.backends.torch.backward import shortcut
from gradviz.backends.torch.backward.observer import Observer, edges_of
from gradviz.backends.torch.backward.reach import Reach, reach_of
from gradviz.backends.torch.log_types import InnerPass, TorchHolder, TorchStep, TorchValue
from gradviz.backends.torch.measure import carries_gradient
from gradviz.errors import WrongStateError
from gradviz.record.edits import Edits
from gradviz.record.keeping.keeper import Keeper
from gradviz.trace.roles import Role
from gradviz.trace.source import short_place


class CannotReplay(WrongStateError):
    def __init__(self, step: TorchStep) -> None:
        place = f" at {short_place(step.stack.source)}" if step.stack.source else ""
        super().__init__(
            f"`{step.op}`{place} cannot be run again by itself (vmap, TorchScript, a tangent, an unseen call of a "
            "Function, or a graph from before the check), so toggles cannot be tried here: "
            "edit the code and check again."
        )


class _Through(torch.autograd.Function):  # type: ignore[misc]
    """Has the value of its first input, and hands the gradient to the others: as it is, or as zeros."""

    @staticmethod
    def forward(ctx: Any, result: Any, passes: bool, *entries: Any) -> Any:
        ctx.passes = passes
        ctx.entries = [entry.detach() for entry in entries]
        return result.clone()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Any:
        return None, None, *(upstream if ctx.passes else torch.zeros_like(entry) for entry in ctx.entries)


class Replay:
    """One rebuilt graph. The `failed` steps pass zeros, which lets a pass go on to further faults.

    With `cuts_as_sources`, the result of each cut requires a gradient, to show what would arrive there.
    With `since`, it is the part from that position of the log on, and shares no leaf with the code's own graph.
    """

    def __init__(
        self,
        keeper: Keeper,
        observer: Observer,
        edits: Edits,
        hooks: Mapping[TorchHolder, list[Any]],
        *,
        failed: Collection[TorchStep | None] = (),
        cuts_as_sources: bool = False,
        since: int = 0,
    ) -> None:
        self._tensors: dict[TorchValue, Tensor] = {}
        self.cut_results: list[TorchValue] = []
        self._keeper = keeper
        self._log = keeper.log
        self._since = since
        self._observer = observer
        self._edits = edits
        self._hooks = hooks
        self._failed = failed
        self._cuts_as_sources = cuts_as_sources
        self._watched: set[TorchValue] = set()
        self._leaves: dict[TorchValue, Tensor] = {}

    def build(self, roots: Sequence[TorchValue], watched: Iterable[TorchValue] = ()) -> list[Tensor]:
        reach = reach_of(roots, self._log, self._edits, self._since)
        if self._keeper.is_lean:
            used = (value for step, followed in reach.items() for value in (*step.outputs, *(followed and step.inputs)))
            self._keeper.recall.bring_back([*roots, *used])
        inner = (step.call.function for step, followed in reach.items() if followed and step.call is not None)
        self._watched.update(watched, *(each.sources for each in inner if isinstance(each, InnerPass)))
        with torch.enable_grad():
            for step, followed in reach.items():
                is_stopped = self._edits.stops(step)
                for value, tensor in zip(step.outputs, self._outputs(step, followed), strict=True):
                    is_finished = tensor.requires_grad and not is_stopped
                    self._tensors[value] = tensor if is_finished else self._finished(value, tensor, bool(followed))
        tensors = [self._tensor(root) for root in roots]
        if self._edits.toggles.release:
            self._mark_overwritten(reach)
        return tensors

    def source(self, value: TorchValue) -> Any:
        """Return the tensor to differentiate by, for a holder's version; None if no gradient can get there."""
        tensor = self._leaves.get(value, self._tensors.get(value))
        return tensor if tensor is not None and tensor.requires_grad else None

    def _mark_overwritten(self, reach: Reach) -> None:
        """Tell autograd which values the graph's in-place ops overwrite, since here those ops work on copies.

        Behind a released stop a derivative may need one, and then raises as it would in the edited code.
        """
        for value, tensor in self._tensors.items():
            writer = value.live.edit and value.live.edit[0].step
            if writer and writer.in_place and reach.get(writer) and value.holder is None:
                torch.autograd.graph.increment_version(tensor)

    def _outputs(self, step: TorchStep, followed: list[TorchValue]) -> list[Tensor]:
        flowing = [tensor for tensor in map(self._tensor, followed) if tensor.requires_grad]
        if not flowing:
            return _recorded_outputs(step)
        if step in self._failed:
            return [_Through.apply(t, False, *flowing) if carries_gradient(t) else t for t in _recorded_outputs(step)]
        first_node = internals.next_node_number()
        inputs = _separate_repeats([self._tensor(value) for value in step.inputs])
        outputs = self._computed(step, inputs, flowing)
        node = outputs[0].grad_fn if len(outputs) == 1 and step.role is not Role.CUSTOM else None
        if node is None or not self._observer.attach_directly(step, inputs, node):
            pairs = zip(step.outputs, outputs, strict=True)
            self._observer.attach(step, edges_of(enumerate(inputs)), pairs, first_node)
        return outputs

    def _computed(self, step: TorchStep, inputs: list[Tensor], flowing: list[Tensor]) -> list[Tensor]:
        if self._edits.bridges and (ends := self._edits.bridge(step, self._log)) is not None:
            entry = inputs[step.inputs.index(ends[0])] if ends[0] in step.inputs else flowing[0]
            return [
                _Through.apply(v.live.usable(), True, entry) if v is ends[1] else v.live.usable() for v in step.outputs
            ]
        if step.role is Role.STOP:
            return [inputs[0].clone()]
        if step.call is None:
            raise CannotReplay(step)
        if isinstance(step.call.function, InnerPass):
            return self._inner_gradients(step.call.function, _recorded_outputs(step))
        given = set(map(id, inputs))
        return [t.clone() if id(t) in given else t for t in shortcut.outputs_of(step, step.call, inputs)]

    def _inner_gradients(self, inner: InnerPass, recorded: list[Tensor]) -> list[Any]:
        pairs = [
            (t, None if seed is None else seed.to(t.device))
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

    def _finished(self, value: TorchValue, tensor: Tensor, passes_gradients: bool) -> Tensor:
        """Make a step's output a leaf if it is a source, and detach it if it is stopped."""
        holder, live = value.holder, value.live
        if not tensor.requires_grad and carries_gradient(tensor):
            if value in self._watched or (holder is not None and live.requires_grad):
                tensor = self._leaves[value] = self._leaf(value, tensor)
            elif self._cuts_as_sources and holder is None and value.step.inputs and not passes_gradients:
                self.cut_results.append(value)
                tensor = self._leaves[value] = tensor.detach().requires_grad_()
                return tensor
        return tensor.detach() if self._edits.stops(value.step) else tensor

    def _leaf(self, value: TorchValue, tensor: Tensor) -> Tensor:
        """Make the leaf for a source.

        While the run goes on that is the user's own tensor, so that its `.grad` is filled.
        """
        live = value.live
        own = None if self._since else live.original()
        if own is not None and live.epoch == live.memory.epoch and own.is_leaf and own.requires_grad:
            return own
        leaf = tensor.detach().requires_grad_()
        if value.holder is not None:
            for hook in self._hooks.get(value.holder, ()):
                leaf.register_hook(hook)
        return leaf

    def _tensor(self, value: TorchValue) -> Tensor:
        return self._tensors[value] if value in self._tensors else value.live.usable()


def pull_through(step: TorchStep, slots: Sequence[int], arriving: Sequence[Tensor | None]) -> Sequence[Tensor | None]:
    """Build one step's graph again, and take the gradients of these inputs alone."""
    if step.call is None or step.call.function is None:
        raise CannotReplay(step)
    inputs = [value.live.usable() for value in step.inputs]
    for slot in slots:
        inputs[slot] = inputs[slot].detach().requires_grad_()
    with torch.enable_grad():
        outputs = shortcut.outputs_of(step, step.call, inputs)
    pairs = [pair for pair in zip(outputs, arriving, strict=True) if pair[1] is not None and pair[0].requires_grad]
    if not pairs:
        return [None] * len(slots)
    roots, seeds = zip(*pairs, strict=True)
    leaving: Sequence[Tensor] = torch.autograd.grad(roots, [inputs[slot] for slot in slots], seeds, allow_unused=True)
    return leaving


def _recorded_outputs(step: TorchStep) -> list[Tensor]:
    return [value.live.usable() for value in step.outputs]


def _separate_repeats(tensors: list[Tensor]) -> list[Tensor]:
    """Clone each repeated tensor, so that both edges of `x * x` have a node of their own."""
    met: set[int] = set()
    for slot, tensor in enumerate(tensors):
        if id(tensor) in met and tensor.requires_grad:
            tensors[slot] = tensor.clone()
        met.add(id(tensor))
    return tensors
