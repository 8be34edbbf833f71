"""The passes that the user's code takes: `backward`, `autograd.grad` and forward mode."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor
from torch.autograd.graph import Node

from gradviz.backends.torch import errors, internals
from gradviz.backends.torch.backward.checkpoints import Checkpoints
from gradviz.backends.torch.backward.observer import Observer
from gradviz.backends.torch.backward.replay import Replay
from gradviz.backends.torch.forward.calls import Call, Slot, tensors_in
from gradviz.backends.torch.forward.capture import Capture
from gradviz.backends.torch.forward.memory import Edit
from gradviz.backends.torch.forward.sharding import Sharding
from gradviz.backends.torch.forward.updates import UpdateHooks
from gradviz.backends.torch.log_types import InnerPass, TorchGradients, TorchHolder, TorchPass, TorchStep, TorchValue
from gradviz.record.cpython.patches import Patches
from gradviz.record.edits import Edits
from gradviz.record.log import OWN_TAPE, PassRecord, Raised
from gradviz.trace.model import FailureKind
from gradviz.trace.roles import Role
from gradviz.trace.source import Stack

_PASSES_WITH_NAMES = 2  # whose local names are kept; a GAN has two, and later ones repeat them


class PassHooks:
    def __init__(self, capture: Capture, update_hooks: UpdateHooks, sharding: Sharding, edits: Edits) -> None:
        self._capture = capture
        self._values = capture.values
        self._observer = capture.observer
        self._update_hooks = update_hooks
        self._sharding = sharding
        self._edits = edits
        self.finished: set[TorchPass] = set()  # those in which a parameter without an entry got no gradient
        self.overwritten: dict[
            TorchStep, tuple[TorchValue, TorchStep]
        ] = {}  # by the step that missed it: a value, and its edit
        self.checkpoints = Checkpoints(capture)
        self.has_nested_transforms = False
        self._forward: TorchPass | None = None
        capture.keeper.repeats_passes = bool(edits.toggles)

    def install(self, patches: Patches) -> None:
        patches.wrap(*internals.ENGINE, self._engine, self._capture.run.rehearsal.on_pass_elsewhere)
        patches.wrap(*internals.FUNCTIONAL_GRAD, self._functional_grad)

    def run_own(self, record: TorchPass) -> None:
        """Take gradviz's own pass, on the graph that the code built."""
        root = self._sharding.seedable(record.roots[0].live.original())
        seeds = record.seeds
        holders = [holder for holder in record.sources if holder.live.requires_grad]
        if root is None or not root.requires_grad or not holders:
            self.finished.add(record)
            return
        keeps_graph = self._values.has_old_graph
        try:
            if self.checkpoints.are_used or self._sharding.is_in_use:  # which refuse a pass that names its sources
                self._accumulate(record, partial(torch.autograd.backward, root, seeds, keeps_graph), is_partial=False)
            else:
                sources = [holder.live for holder in holders]
                self._collect(
                    record, holders, partial(torch.autograd.grad, root, sources, seeds, keeps_graph, allow_unused=True)
                )
        except Exception as error:
            if not record.gradients.raised:
                record.gradients.raised.append(Raised(FailureKind.BACKWARD, error, None))

    def note_dual(self, step: TorchStep, result: Any) -> None:
        """Record forward mode: `make_dual` adds a source to a pass, and `unpack_dual` a root with its tangent."""
        values, record = self._values, self._forward
        step.call = Call(torch.clone, [Slot(0)], {})
        if step.op == "_make_dual":
            if record is None or record.roots:
                record = self._forward = PassRecord([], [], step.stack, OWN_TAPE, 0, forward_mode=True)
            primal = step.inputs[0]
            record.sources.append(self._source(cast(Tensor, primal.live.original()), primal))
        elif record is not None:
            if not record.roots:
                self._capture.log.passes.append(record)
            record.roots.append(step.outputs[0])
            record.stack = step.stack
            record.end = len(self._capture.log.steps)
            tangent = None
            if result[1] is not None:
                made = values.adopt("jvp", [internals.layers_of(result[1])[-1]], step.stack, step.outputs)
                made.during = record
                tangent = made.outputs[0]
            record.results.append(tangent)

    def _source(self, tensor: Tensor, value: TorchValue) -> TorchHolder:
        self._values.hold(tensor, value)
        holder = self._values.holder_of(tensor)
        holder.is_source = True
        return holder

    def _engine(
        self, original: Any, roots: Any, seeds: Any, keeps: bool, creates: bool, inputs: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """Record one call of autograd's engine as a pass. With toggles, it runs on a rebuilt graph."""
        capture = self._capture
        stack = None if capture.is_in_rule else capture.here()
        if stack is None or not all(isinstance(item, torch.Tensor) for item in (*roots, *inputs)):
            if stack is not None:
                capture.run.note_unchecked("A pass that starts or ends at a GradientEdge was not looked at.")
            return original(roots, seeds, keeps, creates, inputs, *args, **kwargs)
        capture.run.note_pass()
        with capture.quietly():
            record, sources = self._begin(roots, seeds, inputs, stack)
            if self._edits.toggles:
                roots, seeds, inputs = self._replayed(record, seeds, sources, inputs)
                # Else torch.func's results would require a gradient, which they do not in the edited code.
                creates = creates and any(holder.live.requires_grad for holder in capture.log.holders)
            run = partial(original, roots, seeds, keeps, creates, inputs, *args, **kwargs)
            if kwargs["accumulate_grad"]:
                self._update_hooks.note_pass(record)
                return self._accumulate(record, run, is_partial=bool(inputs))
            results = self._collect(record, record.sources, run)
            self._note_results(record, sources, results, seeds if creates else None)
            self._update_hooks.note_gradients(record, sources, creates)
            return results

    def _functional_grad(self, original: Any, outputs: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        """Force a pass where every path is cut. torch.func would return zeros without one, and hide the cut."""
        if not any(output.requires_grad or self._is_derivative(output) for output in outputs):
            seeds = args[0] if args else kwargs.get("grad_outputs")
            with suppress(RuntimeError):  # which it raises unless a toggle has opened a path
                creates = kwargs.get("create_graph", True)
                return torch.autograd.grad(outputs, inputs, seeds, create_graph=creates, materialize_grads=True)
        return original(outputs, inputs, *args, **kwargs)

    def _is_derivative(self, tensor: Tensor) -> bool:
        """Say whether the tensor comes from a gradient. That of a linear function is constant without any cut."""
        value = self._values.known(internals.layers_of(tensor)[-1])
        return value is not None and value.live.from_gradient

    def _begin(self, roots: Any, seeds: Any, inputs: Any, stack: Stack) -> tuple[TorchPass, list[TorchValue]]:
        values = self._values
        log = self._capture.log
        depth = max(len(internals.layers_of(each)) for each in (*roots, *inputs, *(s for s in seeds if s is not None)))
        is_functional = internals.in_transform() or depth > 1
        self.has_nested_transforms |= depth > 2 or any(internals.is_batched(s) for s in seeds if s is not None)
        roots, inputs = ([internals.layers_of(tensor)[-1] for tensor in each] for each in (roots, inputs))
        root_values = [values.of(root, stack, is_tracked=True) for root in roots]
        sources = [values.of(tensor, stack) for tensor in inputs]
        holders = [self._source(tensor, value) for tensor, value in zip(inputs, sources, strict=True)]
        with internals.unseen():
            kept = [None if seed is None else internals.layers_of(seed)[-1].detach().clone() for seed in seeds]
        record = PassRecord(root_values, holders, stack, OWN_TAPE, len(log.steps), kept, is_functional=is_functional)
        if len(log.passes) < _PASSES_WITH_NAMES or any(not holder.is_variable for holder in holders):
            for frame in reversed(self._capture.run.stacks.user_frames()):
                record.names = {**frame.f_locals, **record.names}
        log.passes.append(record)
        return record, sources

    def _replayed(self, record: TorchPass, seeds: Any, sources: list[TorchValue], inputs: Any) -> tuple[Any, Any, Any]:
        """Rebuild the graph with the toggles, and return its roots, seeds and sources."""
        replay = Replay(self._capture.keeper, self._observer, self._edits, self._values.hooks)
        with internals.unseen(), internals.outside_transforms():
            roots = replay.build(record.roots, sources)
            # PyTorch made no seed for a loss that required no gradient.
            seeds = [
                torch.ones_like(r) if s is None and r.numel() == 1 else s for r, s in zip(roots, seeds, strict=True)
            ]
        pairs = zip(inputs, map(replay.source, sources), strict=True)
        return tuple(roots), tuple(seeds), tuple(old if new is None else new for old, new in pairs)

    def _collect(self, record: TorchPass, holders: Sequence[TorchHolder], run: Callable[[], Any]) -> Any:
        seen = record.gradients
        with self._observed(record, is_partial=True):
            results = run()
            for holder, result in zip(holders, results, strict=True):
                seen.of_sources[holder] = self._observer.meter.of_source(self._sharding.whole(result))
        return results

    def _accumulate(self, record: TorchPass, run: Callable[[], Any], is_partial: bool) -> Any:
        """Run a pass that fills `.grad`. Its gradients are read on their way there, without those of earlier passes."""
        state = self._capture.state
        totals: dict[TorchHolder, Tensor | None] = dict.fromkeys(self.checkpoints.read_twice(record))
        leaves = [h for h in self._capture.log.holders if h.live.requires_grad and h.versions and h.live.is_leaf]
        entering = self._update_hooks.ledger.adding(record, leaves if record.by_user else ())
        with entering, self._sharding.reducing(record), self._observed(record, is_partial), ExitStack() as hooks:
            for holder in leaves:
                state.keep_tensor(holder.live)
                if holder.live.grad is not None:
                    state.memories.before_write(holder.live.grad, Edit("backward", record.stack))
                for receiver in self._sharding.receivers(holder):
                    node = torch.autograd.graph.get_gradient_edge(receiver).node
                    hooks.callback(_remove, node, node.register_prehook(partial(self._reach, record, totals, holder)))
            try:
                return run()
            finally:
                gradients = [holder.live.grad for holder in leaves if holder.live.grad is not None]
                state.memories.note_born(gradients, [])

    def _reach(
        self, record: TorchPass, totals: dict[TorchHolder, Any], holder: TorchHolder, arriving: Sequence[Tensor]
    ) -> None:
        gradient = self._sharding.whole(arriving[0])
        if gradient is None:
            return
        if holder in totals:
            gradient = totals[holder] = gradient if totals[holder] is None else gradient + totals[holder]
        record.gradients.of_sources[holder] = self._observer.meter.of_source(gradient)

    @contextmanager
    def _observed(self, record: TorchPass, is_partial: bool) -> Iterator[None]:
        try:
            with self._observer.watching(record.gradients, is_partial):
                yield
            self.finished.add(record)
        except Exception as error:
            if errors.is_about_no_graph(error):
                self.finished.add(record)
            elif self._is_in_users_rule() or not errors.is_about_missing_gradients(error):
                self._note_raised(record, error)
            self._after(record)
            raise
        self._after(record)

    def _after(self, record: TorchPass) -> None:
        """Have the keeper judge a pass that has ended. In a lean run, its names then hold no activations."""
        keeper = self._capture.keeper
        with internals.unseen():
            keeper.recall.forget()
            keeper.after_pass(record)
            if keeper.is_lean:
                record.names = {name: item for name, item in record.names.items() if not self._has_activations(item)}

    def _has_activations(self, item: object) -> bool:
        """Say whether an object holds results that are neither a loss nor a source, and so need no name."""
        results = (tensor for tensor in tensors_in(item) if tensor.grad_fn is not None and tensor.numel() > 1)
        return any(id(tensor) not in self._values.holders for tensor in results)

    def _is_in_users_rule(self) -> bool:
        return self._observer.running is not None and self._observer.running[0].role is Role.CUSTOM

    def _note_raised(self, record: TorchPass, error: Exception) -> None:
        raised = raised_in(self._observer, error)
        record.gradients.raised.append(raised)
        if raised.kind is not FailureKind.OVERWRITTEN or self._observer.running is None:
            return
        victim, node = self._observer.running
        if (found := errors.overwriting_edit(error, victim, node)) is not None:
            value, edit = found
            if edit.step is None:
                edit.step = self._values.add_edit(edit, value)
            self.overwritten[victim] = value, edit.step

    def _note_results(self, record: TorchPass, sources: list[TorchValue], results: Any, seeds: Any) -> None:
        """Add a step for the gradients that a pass returned.

        `seeds` is None unless the pass made a graph of its own.
        """
        given = [
            (value, internals.layers_of(r)[-1]) for value, r in zip(sources, results, strict=True) if r is not None
        ]
        if not given:
            return
        step = self._values.adopt("autograd.grad", [tensor for _, tensor in given], record.stack, record.roots)
        step.during = record
        step.derivative_of = _first_nonfinite(record.gradients) or record.roots[0].step
        # Under `jvp` the results have no graph of autograd's, and depend on their inputs all the same.
        is_in_forward_mode = self._forward is not None and not self._forward.roots
        if seeds is None:
            step.tapes = frozenset()
        elif (step.call is None or is_in_forward_mode) and not any(
            seed is not None and seed.requires_grad for seed in seeds
        ):
            step.call = Call(InnerPass(record.roots, record.seeds or [], [value for value, _ in given]), (), {})
        for value in step.outputs:
            value.live.from_gradient = value.derived = True
        outputs = iter(step.outputs)
        record.results = [None if result is None else next(outputs) for result in results]


def raised_in(observer: Observer, error: Exception) -> Raised:
    return Raised(errors.classify_backward(error), error, observer.running[0] if observer.running else None)


def _remove(node: Node, handle: Any) -> None:
    """Remove a hook. The node is passed only to keep it alive, or autograd would make another without the hook."""
    handle.remove()


def _first_nonfinite(seen: TorchGradients) -> TorchStep | None:
    return next((step for (step, _), stats in seen.left.items() if stats is not None and not stats.is_finite), None)
