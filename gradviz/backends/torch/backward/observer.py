"""Watching autograd's nodes as they run: what arrives at each step, and what leaves it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.autograd.graph import Node

from gradviz.backends.torch import internals
from gradviz.backends.torch.log_types import TorchGradients, TorchStep, TorchValue
from gradviz.backends.torch.measure import Meter
from gradviz.trace.roles import Role

if TYPE_CHECKING:
    from gradviz.trace.storage.journal import Journal

FRAMEWORK = "PyTorch"
Edges = dict[object, int]  # where autograd sends an input's gradient -> the input's slot
Tap = tuple[Any, int, int]  # a node, one of its outgoing edges, and the slot that the edge stands for
_Results = Sequence[tuple[int, TorchValue]]  # a node's outputs, by their numbers
_Exits = Sequence[tuple[int, int, bool]]  # a node's taps: the edge, its slot, and whether other edges share that slot
_SHALLOW = 2**12  # steps; a chain of so many nodes can be freed by recursion
_GOLDEN_RATIO = 0.6180339887  # its multiples fall evenly on the ops of a loop of any length
_SHARE_OF_BREAKS = 0.2


def edges_of(inputs: Iterable[tuple[int, Any]]) -> Edges:
    """Map where each input's gradient goes to its slot.

    Call it before the op: one in place gives its input a new node.
    """
    edges: Edges = {}
    for slot, tensor in inputs:
        if tensor.requires_grad:
            node = tensor.grad_fn
            edges.setdefault(id(tensor) if node is None else (node, tensor.output_nr), slot)
    return edges


def _break_chain(node: Node, position: int) -> None:
    """Have some nodes hold the next ones through Python, which frees nested containers without deep recursion.

    PyTorch 2.13 frees nodes that Python has seen by recursion, and a long chain overflows the stack. This can go once
    it no longer does.
    """
    if position * _GOLDEN_RATIO % 1 < _SHARE_OF_BREAKS:
        node.metadata["gradviz"] = node.next_functions


class _ByNode(dict[Any, Any]):
    """A table by autograd's nodes. Once loosened, its entries live in the nodes and so keep no graph alive."""

    __slots__ = ("_key",)

    def __init__(self) -> None:
        self._key: object = None

    def __missing__(self, node: Node) -> Any:
        return None if self._key is None else node.metadata.get(self._key)

    def loosen(self) -> None:
        self._key = self._key or object()
        while self:
            node, entry = self.popitem()
            node.metadata[self._key] = entry


class Observer:
    def __init__(self, journal: Journal | None = None) -> None:
        self.meter = Meter()
        self.running: tuple[TorchStep, Any] | None = None  # the step whose derivative began last, and its node
        self._journal = journal
        self._results = _ByNode()  # `_Results`; a direct one's is its step's only output
        self._direct = _ByNode()  # its step, and its edges' slots
        self._handles: list[Any] = []
        self._on_entry = internals.SharedHook(self._enter)
        self._seen: TorchGradients | None = None
        self._is_partial = False
        self._sums: dict[tuple[TorchStep, int], Any] = {}

    def attach(
        self, step: TorchStep, edges: Edges, outputs: Iterable[tuple[TorchValue, Tensor]], first_node: int
    ) -> set[int]:
        """Hook the nodes that one op made, which are numbered from `first_node`. Returns the slots that they reach."""
        results = self._note_results(outputs)
        nodes = list(results)
        seen = set(results)
        taps = []
        for node in nodes:
            for position, edge in enumerate(node.next_functions):
                child = edge[0]
                if child is None:
                    continue
                slot = edges.get(edge)
                if slot is None and (leaf := _leaf_behind(child, edges, step)) is not None:
                    slot = edges.get(id(leaf))
                elif slot is None and child not in seen and internals.node_number(child) >= first_node:
                    seen.add(child)
                    nodes.append(child)
                if slot is not None:
                    taps.append((node, position, slot))
        if step.role is Role.CUSTOM:  # the user's rule may edit what arrives
            self._watch_arrivals(step, results)
            results = {}
        for node in results:
            self._on_entry.add_to(node)
        if step.position > _SHALLOW:
            for node in nodes:
                _break_chain(node, step.position)
        return self._watch_exits(step, results, taps, is_whole=len(nodes) == 1)

    def attach_directly(self, step: TorchStep, inputs: Sequence[Tensor], node: Node) -> bool:
        """Do the work of `attach` faster, for an op with one result.

        Returns False, having done nothing, unless the op made one node, with an edge for each input in order.
        """
        edges = node.next_functions
        has_number = len(edges) == len(inputs) + 1 and edges[-1][0] is None  # as in `x * 2`
        if len(edges) != len(inputs) and not has_number:
            return False
        slots = []
        for slot, tensor in enumerate(inputs):
            child, number = edges[slot]
            if child is None:
                if tensor.requires_grad:
                    return False
            elif (child is tensor.grad_fn and number == tensor.output_nr) or internals.leaf_of(child) is tensor:
                slots.append(slot)
            else:
                return False
        self._direct[node] = step, tuple(slots)
        self._results[node] = ()
        self._on_entry.add_to(node)
        self._handles.append(node.register_hook(self._leave_directly))
        if step.position > _SHALLOW:
            _break_chain(node, step.position)
        return True

    def watch_results(
        self, step: TorchStep, outputs: Iterable[tuple[TorchValue, Tensor]], taps: Sequence[Tap] = ()
    ) -> None:
        """Hook the nodes of a step that were made earlier, or unseen."""
        self._watch_arrivals(step, self._note_results(outputs))
        self._watch_exits(step, {}, taps, is_whole=False)

    def result_at(self, edge: tuple[Any, int]) -> TorchValue | None:
        node, wanted = edge
        own = direct[0].outputs[0] if (direct := self._direct[node]) else None
        return next((value for number, value in self._results[node] or () if number == wanted), own)

    def watch_unchanged(self, step: TorchStep, tensor: Tensor) -> None:
        """Hook a step that autograd does not know of: what arrives at its result goes on to its first input."""
        node, number = tensor.grad_fn, tensor.output_nr
        if node is not None:
            self._handles.append(node.register_prehook(lambda arriving: self._note(step, arriving[number])))

    def before(self, node: Node, look: Callable[[TorchGradients, Sequence[Tensor | None]], None]) -> None:
        """Have each watched pass call `look` with what it has seen, and with what arrives at the node."""

        def hook(arriving: Sequence[Tensor | None]) -> None:
            if self._seen is not None:
                look(self._seen, arriving)

        self._handles.append(node.register_prehook(hook))

    def watched_hook(self, step: TorchStep, hook: Callable[[Any], Any]) -> Callable[[Any], Any]:
        def watched(gradient: Tensor) -> Any:
            self.running = step, None
            self._note(step, gradient)
            self.meter.flush()
            changed = hook(gradient)
            if self._seen is not None and gradient is not None:
                self._note_left(self._seen, (step, 0), gradient if changed is None else changed)
            return changed

        return watched

    @contextmanager
    def watching(self, seen: TorchGradients, is_partial: bool) -> Iterator[None]:
        """Write the gradients of the pass inside the block to `seen`.

        A partial pass names its sources, and autograd leaves out the edges that lead to none of them.
        """
        outer = self._seen, self._is_partial, self._sums
        self._seen = seen
        self._is_partial = is_partial
        self._sums = {}
        self.running = None
        try:
            with observable_passes():
                yield
        finally:
            for edge, total in self._sums.items():
                self._note_left(seen, edge, total)
            self._seen, self._is_partial, self._sums = outer
            self.meter.flush()
            if self._journal is not None:
                self._journal.returned()

    def loosen(self) -> None:
        """Stop holding the nodes so far, so that a graph goes when the code drops it."""
        self._direct.loosen()
        self._results.loosen()

    def close(self) -> None:
        """Take the hooks off. The user's tensors may outlive the check, and their graphs must not hold on to it."""
        for handle in self._handles:
            handle.remove()
        self._on_entry.remove()
        self._handles = []
        self._direct.clear()
        self.running = None
        # Newest first, so that freeing one node never frees a long chain, which would recurse.
        while self._results:
            self._results.popitem()

    def _note_results(self, outputs: Iterable[tuple[TorchValue, Tensor]]) -> dict[Any, list[tuple[int, TorchValue]]]:
        by_node: dict[Any, list[tuple[int, TorchValue]]] = {}
        for value, tensor in outputs:
            if (node := tensor.grad_fn) is not None:
                by_node.setdefault(node, []).append((tensor.output_nr, value))
        for node, results in by_node.items():
            self._results[node] = [*results, *earlier] if (earlier := self._results[node]) else results
        return by_node

    def _watch_arrivals(self, step: TorchStep, results: Mapping[Any, _Results]) -> None:
        for node, its_results in results.items():
            self._handles.append(node.register_prehook(partial(self._arrive, step, its_results)))

    def _watch_exits(
        self, step: TorchStep, results: Mapping[Any, _Results], taps: Sequence[Tap], is_whole: bool
    ) -> set[int]:
        """Hook the taps, and return their slots. To save a hook, the same one reads what arrived at the `results`."""
        slots: set[int] = set()
        shared: set[int] = set()
        for _, _, slot in taps:
            (shared if slot in slots else slots).add(slot)
        by_node: dict[Any, list[tuple[int, int, bool]]] = {node: [] for node in results}
        for node, position, slot in taps:
            by_node.setdefault(node, []).append((position, slot, slot in shared))
        for node, exits in by_node.items():
            self._handles.append(node.register_hook(partial(self._leave, step, results.get(node, ()), exits, is_whole)))
        return slots

    def _enter(self, gradient: Tensor) -> None:
        if self._seen is None:
            return
        node = internals.running_node()
        step = direct[0] if (direct := self._direct[node]) else self._results[node][0][1].step
        self.running = step, node
        if self._journal is not None:
            self._journal.about_to_run(FRAMEWORK, step.op, step.stack, True)

    def _arrive(self, step: TorchStep, results: _Results, arriving: Sequence[Tensor]) -> None:
        if self._seen is None:
            return
        self._leave(step, results, (), False, (), arriving)
        self.running = step, internals.running_node()
        if step.role is Role.CUSTOM:
            self.meter.flush()
        if self._journal is not None:
            self._journal.about_to_run(FRAMEWORK, step.op, step.stack, True)

    def _leave_directly(self, leaving: Sequence[Tensor], arriving: Sequence[Tensor]) -> None:
        """Do the work of `_leave` for a node from `attach_directly`, which has only one result."""
        seen = self._seen
        if seen is None:
            return
        step, slots = self._direct[internals.running_node()]
        for gradient in arriving:
            if gradient is not None and (stats := self.meter.measure(gradient)) is not None:
                seen.arrived[step.outputs[0]] = stats
        for slot in slots:
            if leaving[slot] is None:
                self._note_none(seen, step, slot, slot, arriving)
            elif (stats := self.meter.measure(leaving[slot])) is not None:
                seen.left[step, slot] = stats
        self.running = None

    def _leave(
        self,
        step: TorchStep,
        results: _Results,
        exits: _Exits,
        is_whole: bool,
        leaving: Sequence[Tensor],
        arriving: Any,
    ) -> None:
        seen = self._seen
        if seen is None:
            return
        for number, value in results:
            if arriving[number] is not None and (stats := self.meter.measure(arriving[number])) is not None:
                seen.arrived[value] = stats
        for position, slot, is_shared in exits:
            gradient = leaving[position]
            if gradient is None:
                self._note_none(seen, step, position, slot, arriving)
            elif is_shared:
                self._add(step, slot, gradient)
            elif (stats := self.meter.measure(gradient)) is not None:
                seen.left[step, slot] = stats
        if is_whole:
            self.running = None

    def _note_none(
        self, seen: TorchGradients, step: TorchStep, position: int, slot: int, arriving: Sequence[Tensor]
    ) -> None:
        """Note that no gradient left by this edge, if the pass asked for one and one arrived."""
        is_asked = not self._is_partial or step.role is Role.CUSTOM or internals.is_edge_needed(position)
        if is_asked and any(gradient is not None for gradient in arriving):
            seen.left.setdefault((step, slot), None)

    def _add(self, step: TorchStep, slot: int, gradient: Tensor) -> None:
        with internals.unseen():
            gradient = internals.layers_of(gradient)[-1].detach()
            total = self._sums.get((step, slot))
            fits = total is not None and total.shape == gradient.shape
            self._sums[step, slot] = gradient + total if fits and not gradient.is_sparse else gradient

    def _note(self, step: TorchStep, gradient: Tensor) -> None:
        if self._seen is not None and gradient is not None and (stats := self.meter.measure(gradient)) is not None:
            self._seen.arrived[step.outputs[0]] = self._seen.left[step, 0] = stats

    def _note_left(self, seen: TorchGradients, edge: tuple[TorchStep, int], gradient: Tensor) -> None:
        if (stats := self.meter.measure(gradient)) is not None:
            seen.left[edge] = stats


@contextmanager
def observable_passes() -> Iterator[None]:
    # Else a GPU's nodes would run on a thread of their own, beside the CPU's and out of the patches' reach.
    with _without_nan_check(), torch.autograd.set_multithreading_enabled(False):
        yield


def _without_nan_check() -> AbstractContextManager[object]:
    """Switch off anomaly mode's NaN check, which would end the pass and hide how far the NaN gets."""
    return torch.autograd.set_detect_anomaly(True, check_nan=False) if torch.is_anomaly_enabled() else nullcontext()


def _leaf_behind(node: Node, edges: Edges, step: TorchStep) -> Any:
    """Find the leaf that the node stands for, also behind the cast that autocast shares among a weight's uses."""
    leaf = internals.leaf_of(node)
    if leaf is None and step.call is not None and step.call.autocast is not None and node.name() == "ToCopyBackward0":
        leaf = internals.leaf_of(node.next_functions[0][0])
        return leaf if id(leaf) in edges else None
    return leaf
