"""A pass taken again, on a graph rebuilt from the recorded values. None of the user's code runs but custom rules."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from contextlib import closing, nullcontext
from typing import Any

import numpy as np
import paddle

from gradviz.backends.paddle import internals
from gradviz.backends.paddle.backward.observer import Observer, is_followed, own_edges
from gradviz.backends.paddle.backward.reach import followed_inputs, steps_behind
from gradviz.backends.paddle.forward.calls import InnerPass
from gradviz.backends.paddle.internals import Tensor
from gradviz.backends.paddle.log_types import LiveGradients, LiveHolder, LivePass, LiveStep, LiveValue
from gradviz.backends.paddle.measure import measure, on_host, to_tensor
from gradviz.backends.paddle.state import streams_rewound
from gradviz.backends.paddle.vocabulary import ALL_OR_NONE
from gradviz.errors import WrongStateError
from gradviz.record.edits import Edits
from gradviz.record.failures import at_line
from gradviz.record.keeping.keeper import Keeper
from gradviz.record.log import Gradients
from gradviz.record.second_look import past_failures
from gradviz.trace.roles import Role
from gradviz.trace.stats import Array


class CannotReplay(WrongStateError):
    def __init__(self, step: LiveStep) -> None:
        super().__init__(
            f"`{step.op}`{at_line(step.stack)} cannot be run again by itself (a loaded program, or a graph from "
            "before the check), so toggles cannot be tried here: edit the code and check again."
        )


def seeds_of(record: LivePass, roots: Sequence[Tensor]) -> list[Any]:
    seeds = record.seeds or [None] * len(roots)
    return [
        paddle.ones_like(root) if seed is None else to_tensor(seed, value.live.dtype, root.place)
        for value, root, seed in zip(record.roots, roots, seeds, strict=True)
    ]


def second_pass(
    keeper: Keeper,
    edits: Edits,
    record: LivePass,
    failed: Collection[LiveStep | None] = (),
    cuts_as_sources: bool = False,
) -> tuple[LiveGradients, dict[LiveHolder, Tensor]]:
    """Take the pass on a rebuilt graph. Also gives each holder's gradient as a tensor."""
    gradients: dict[LiveHolder, Tensor] = {}

    def attempt(passed: Collection[LiveStep | None]) -> LiveGradients:
        nonlocal gradients
        with closing(Observer()) as observer, internals.dynamic_mode():
            seen, gradients = _Replay(keeper, edits, observer, passed, cuts_as_sources).differentiate(record)
        return seen

    with streams_rewound():
        return past_failures(attempt, failed), gradients


def pull_through(step: LiveStep, slots: Sequence[int], arriving: Sequence[Array | None]) -> list[Array | None]:
    """Build one step's graph again, and take the gradients of these inputs."""
    if step.call is None or step.call.function is None:
        raise CannotReplay(step)
    inputs = [value.live.fresh_tensor() for value in step.inputs]
    for slot, value in enumerate(step.inputs):
        # Some derivatives crash unless each input that took a gradient in the run takes one again.
        is_needed = step.op in ALL_OR_NONE or (step.role is Role.OTHER and value.live.requires_grad)
        if value.live.is_float and (slot in slots or is_needed):
            inputs[slot].stop_gradient = False
    with streams_rewound() if step.call.streams is not None else nullcontext():
        results = zip(step.outputs, step.call.run(inputs), arriving, strict=True)
    starts = [
        (output, to_tensor(np.asarray(seed), value.live.dtype, output.place))
        for value, output, seed in results
        if seed is not None and not output.stop_gradient
    ]
    if starts:
        internals.run_backward([output for output, _ in starts], [seed for _, seed in starts], False)
    return [None if inputs[slot].grad is None else on_host(inputs[slot].grad) for slot in slots]


class _Replay:
    def __init__(
        self,
        keeper: Keeper,
        edits: Edits,
        observer: Observer,
        failed: Collection[LiveStep | None],
        cuts_as_sources: bool,
    ) -> None:
        self._log = keeper.log
        self._recall = keeper.recall
        self._edits = edits
        self._observer = observer
        self._failed = failed  # these pass zeros
        self._cuts_as_sources = cuts_as_sources  # the results of cuts then take a gradient, to show what would arrive
        self._tensors: dict[LiveValue, Any] = {}
        self._sources: dict[LiveValue, Any] = {}

    def differentiate(self, record: LivePass) -> tuple[LiveGradients, dict[LiveHolder, Tensor]]:
        for step in steps_behind(record.roots, self._log, self._edits):
            for value, tensor in zip(step.outputs, self._outputs(step), strict=True):
                self._tensors[value] = self._for_consumers(value, tensor)
        roots = [self._tensor(root) for root in record.roots]
        seen: LiveGradients = Gradients()
        totals: dict[LiveHolder, Tensor] = {}
        starts = [pair for pair in zip(roots, seeds_of(record, roots), strict=True) if not pair[0].stop_gradient]
        try:
            with self._observer.watching(seen, is_partial=False):
                if starts:
                    internals.run_backward([root for root, _ in starts], [seed for _, seed in starts], False)
        except Exception as error:
            seen.raised.append(self._observer.raised(error))
            return seen, totals
        for value, tensor in self._sources.items():
            if (stats := measure(gradient := tensor.grad)) is not None:
                seen.arrived[value] = stats
                if (holder := value.holder) is not None:
                    totals[holder] = totals[holder] + gradient if holder in totals else gradient
        seen.of_sources = {holder: measure(total) for holder, total in totals.items()}
        return seen, totals

    def _outputs(self, step: LiveStep) -> list[Any]:
        entries = map(self._tensor, followed_inputs(step, self._log, self._edits))
        followed = [tensor for tensor in entries if not tensor.stop_gradient]
        if not followed:
            return list(map(self._recorded, step.outputs))
        if step in self._failed:
            self._recall.bring_back(step.outputs)
            return [_standing_for(value, _zeros_from(followed, value)) for value in step.outputs]
        if step.call is not None and isinstance(step.call.function, InnerPass):
            outputs = self._inner_gradients(step.call.function, step.outputs)
            self._observer.attach(step, (), outputs)
            return outputs
        ends = self._edits.bridge(step, self._log)
        is_rule = step.role is Role.CUSTOM and bool(step.label)
        inputs = [self._tensor(value) for value in step.inputs if value.step.rule is not step]
        edges = {} if is_rule else own_edges(step.op, inputs)
        inputs = [edges.get(slot, tensor) for slot, tensor in enumerate(inputs)]
        if ends is not None:
            self._recall.bring_back(step.outputs)
            entry = inputs[step.inputs.index(ends[0])] if ends[0] in step.inputs else followed[0]
            outputs = [_standing_for(value, entry if value is ends[1] else None) for value in step.outputs]
        elif step.role is Role.STOP:
            outputs = [inputs[0].clone()]
        elif step.call is None or step.call.function is None:
            raise CannotReplay(step)
        else:
            given = set(map(id, inputs))
            results = step.call.run(list(map(_taking_gradient, inputs)) if step.op in ALL_OR_NONE else inputs)
            outputs = [output.clone() if id(output) in given else output for output in results]
        self._observer.attach(step, () if is_rule else enumerate(inputs), outputs)
        return outputs

    def _inner_gradients(self, inner: InnerPass, results: list[LiveValue]) -> list[Any]:
        pairs = [
            (root, paddle.ones_like(root) if seed is None else self._tensor(seed))
            for value, seed in zip(inner.roots, inner.seeds, strict=True)
            if not (root := self._tensor(value)).stop_gradient
        ]
        sources = [self._sources.get(value, self._tensor(value)) for value in inner.sources]
        wanted = list({id(source): source for source in sources if not source.stop_gradient}.values())
        found = {}
        if pairs and wanted:
            roots, seeds = map(list, zip(*pairs, strict=True))
            gradients = paddle.grad(roots, wanted, seeds, create_graph=True, allow_unused=True)
            found = {id(source): g for source, g in zip(wanted, gradients, strict=True) if g is not None}
        zeros = (paddle.zeros(value.live.shape, value.live.dtype) for value in results)
        return [found.get(id(source), zero) for source, zero in zip(sources, zeros, strict=True)]

    def _for_consumers(self, value: LiveValue, tensor: Tensor) -> Any:
        """Make the tensor a source if its gradient is wanted, and cut it if a toggle stops its op."""
        is_cut = self._cuts_as_sources and value.derived and bool(value.step.inputs) and value.holder is None
        if value.live.is_float and tensor.stop_gradient:
            if is_cut or (value.holder is not None and value.live.requires_grad):
                tensor.stop_gradient = False
                self._sources[value] = tensor
                if is_cut:
                    return tensor
        elif value.holder is not None and is_followed(tensor):
            tensor.retain_grads()
            self._sources[value] = tensor
        return tensor.detach() if self._edits.stops(value.step) else tensor

    def _tensor(self, value: LiveValue) -> Any:
        if value not in self._tensors:
            self._tensors[value] = self._recorded(value)
        return self._tensors[value]

    def _recorded(self, value: LiveValue) -> Any:
        """Make a tensor of a value's elements, with no history. Raises `Gone` if they were let go for good."""
        self._recall.bring_back([value])
        return value.live.fresh_tensor()


def _taking_gradient(tensor: Tensor) -> Any:
    """The tensor, or if it takes no gradient, a leaf whose gradient nobody reads."""
    if not tensor.stop_gradient:
        return tensor
    leaf = tensor.detach()
    leaf.stop_gradient = False
    return leaf


def _standing_for(value: LiveValue, carrier: Tensor) -> Any:
    """Make a tensor of the value's recorded elements, whose gradient goes to the carrier unchanged."""
    recorded = value.live.fresh_tensor()
    if carrier is None or not value.live.is_float:
        return recorded
    result = carrier.astype(recorded.dtype).clone()
    internals.share_memory(recorded, result)
    return result


def _zeros_from(tensors: list[Tensor], like: LiveValue) -> Any:
    """Make a result that depends on the tensors and hands them exact zeros, whatever arrives."""
    if not like.live.is_float:
        return None
    total = paddle.add_n([tensor.sum().astype(like.live.dtype) for tensor in tensors])
    return paddle.where(paddle.zeros(like.live.shape, "bool"), total, paddle.zeros(like.live.shape, like.live.dtype))
