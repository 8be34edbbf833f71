"""The passes that run on the code's own graph: `backward`, `paddle.grad`, and gradviz's."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from gradviz.backends.paddle import errors, internals
from gradviz.backends.paddle.backward.replay import second_pass, seeds_of
from gradviz.backends.paddle.forward.calls import InnerPass
from gradviz.backends.paddle.forward.capture import Capture
from gradviz.backends.paddle.forward.updates import UpdateHooks
from gradviz.backends.paddle.forward.values import Write
from gradviz.backends.paddle.internals import Tensor
from gradviz.backends.paddle.log_types import LiveGradients, LiveHolder, LivePass, LiveStep, LiveValue
from gradviz.backends.paddle.measure import measure, on_host
from gradviz.record.cpython.patches import Patches
from gradviz.record.edits import Edits
from gradviz.record.log import OWN_TAPE, PassRecord, Raised, ancestry
from gradviz.trace.model import FailureKind
from gradviz.trace.source import Stack

_PASSES_WITH_NAMES = 2  # a GAN has two losses; later passes of a loop see the same local names


class PassHooks:
    def __init__(self, capture: Capture, updates: UpdateHooks, edits: Edits) -> None:
        self._capture = capture
        self._values = capture.values
        self._training = updates
        self._edits = edits
        self._places: set[Stack] = set()  # of the passes that have names
        self.finished: set[LivePass] = set()  # those in which a source without an entry got no gradient
        self.complete: set[LivePass] = set()  # those in which that holds for every leaf
        self.overwritten: dict[
            LiveStep, tuple[LiveValue, LiveStep]
        ] = {}  # by the step that missed it: a value, and its edit

    def install(self, patches: Patches) -> None:
        patches.wrap(
            *internals.place_of(internals.BACKWARD), self._backward, self._capture.run.rehearsal.on_pass_elsewhere
        )
        patches.wrap(*internals.place_of(internals.PARTIAL_BACKWARD), self._grad)

    def run_own(self, record: LivePass) -> None:
        root = record.roots[0].live.original()
        if root.stop_gradient:
            self.finished.add(record)
            self.complete.add(record)
            return
        try:
            self._accumulate(record, partial(internals.run_backward, [root], seeds_of(record, [root]), True))
        except Exception as error:
            if not record.gradients.raised:
                record.gradients.raised.append(Raised(FailureKind.BACKWARD, error, None))

    def _begin(self, roots: Sequence[Tensor], seeds: Sequence[Any], stack: Stack, accumulates: bool) -> LivePass:
        log, run = self._capture.log, self._capture.run
        values = [self._values.of(root, stack, is_tracked=True) for root in roots]
        record = PassRecord(values, [], stack, OWN_TAPE, len(log.steps))
        record.seeds = [None if seed is None else on_host(seed) for seed in seeds or ()] or None
        if len(log.passes) < _PASSES_WITH_NAMES or not (accumulates or stack in self._places):
            self._places.add(stack)
            record.names = run.stacks.user_locals()
        log.passes.append(record)
        self._training.note_pass(record, accumulates)
        return record

    def _end(self, record: LivePass) -> None:
        self._capture.keeper.recall.forget()
        self._capture.keeper.after_pass(record)

    def _backward(self, original: Any, roots: Any, seeds: Any, *args: Any) -> None:
        capture = self._capture
        stack = capture.here()
        if stack is None:
            original(roots, seeds, *args)
            return
        capture.run.note_pass()
        with capture.busy(), ExitStack() as ending:
            record = self._begin(roots, seeds, stack, accumulates=True)
            ending.callback(self._end, record)
            if not self._edits.toggles:
                self._accumulate(record, partial(original, roots, seeds, *args))
                return
            # A pass of one step hands each leaf its toggled gradient, so that Paddle adds it to `.grad` as usual.
            gradients = {h: g for h, g in self._toggled(record).items() if h.live.is_leaf}
            with self._training.ledger.adding(record, list(gradients)):
                for holder, gradient in gradients.items():
                    is_stopped, holder.live.stop_gradient = holder.live.stop_gradient, False
                    original([holder.live.clone()], [gradient], *args)
                    holder.live.stop_gradient = is_stopped

    def _grad(self, original: Any, roots: Any, inputs: Any, seeds: Any, keeps: bool, creates: bool, *args: Any) -> Any:
        capture, values = self._capture, self._values
        stack = capture.here()
        run = partial(original, roots, inputs, seeds, keeps, creates, *args)
        if stack is None:
            return run()
        capture.run.note_pass()
        with capture.busy(), ExitStack() as ending:
            sources = [values.hold(tensor, self._as_source(tensor, stack)) for tensor in inputs]
            given = [None if seed is None else values.of(seed, stack) for seed in seeds or [None] * len(roots)]
            record = self._begin(roots, seeds, stack, accumulates=False)
            if not creates:  # else it is part of a later pass
                ending.callback(self._end, record)
            record.sources = [values.holder_of(tensor) for tensor in inputs]
            for holder in record.sources:
                holder.is_source = True
            results = self._toggled_results(record, run) if self._edits.toggles else self._collect(record, run)
            self._note_results(record, InnerPass(record.roots, given, sources), results, creates)
        return results

    def _as_source(self, tensor: Tensor, stack: Stack) -> LiveValue:
        value, holder = self._values.of(tensor, stack), self._values.holders.get(id(tensor))
        return holder.versions[-1] if holder is not None and holder.versions and value.holder is None else value

    def _toggled(self, record: LivePass) -> dict[LiveHolder, Any]:
        record.gradients, gradients = second_pass(self._capture.keeper, self._edits, record)
        self.finished.add(record)
        self.complete.add(record)
        if record.gradients.raised:
            raise record.gradients.raised[0].error
        return gradients

    def _toggled_results(self, record: LivePass, run: Callable[[], Any]) -> list[Any]:
        gradients = self._toggled(record)
        if any(gradients.get(holder) is None for holder in record.sources):
            run()  # raises if the code does not allow for that
        return [gradients.get(holder) for holder in record.sources]

    def _collect(self, record: LivePass, run: Callable[[], Any]) -> Any:
        with self._observed(record, is_partial=True):
            results = run()
        record.gradients.of_sources = {h: measure(g) for h, g in zip(record.sources, results, strict=True)}
        return results

    def _accumulate(self, record: LivePass, run: Callable[[], Any]) -> None:
        """Run a pass that fills `.grad`.

        That also holds earlier passes' gradients, so this one's are read on their way there.
        """
        seen = record.gradients
        holders = [h for h in self._capture.log.holders if any(value.live.requires_grad for value in h.versions)]

        def reach(holder: LiveHolder, gradient: Tensor) -> None:
            seen.of_sources[holder] = measure(gradient)

        entering = self._training.ledger.adding(record, holders if record.by_user else ())
        with entering, self._observed(record, is_partial=False), ExitStack() as hooks:
            for holder in holders:
                if internals.graph_node(tensor := holder.live) is not None:
                    number = internals.add_gradient_hook(tensor, partial(reach, holder))
                    hooks.callback(internals.remove_gradient_hook, tensor, number)
                if tensor.is_leaf and tensor.grad is not None:
                    self._values.note_write(tensor.grad, Write(record.stack))
            run()
        self.complete.add(record)

    @contextmanager
    def _observed(self, record: LivePass, is_partial: bool) -> Iterator[None]:
        observer = self._capture.observer
        try:
            with observer.watching(record.gradients, is_partial):
                yield
            self.finished.add(record)
        except Exception as error:
            if not errors.is_about_missing_gradients(error) or error.__cause__ is not None:
                record.gradients.raised.append(self._located(record, observer.raised(error)))
            raise

    def _located(self, record: LivePass, raised: Raised) -> Raised:
        if raised.kind is FailureKind.FREED:  # Paddle finds that out before it calls the step's hooks
            return Raised(raised.kind, raised.error, self._freed_step(record))
        if raised.kind is FailureKind.OVERWRITTEN and (victim := raised.step) is not None:
            for value in (*victim.outputs, *victim.inputs):
                later = (write.value for write in self._values.writes.get(value.live.storage, [])[value.live.epoch :])
                if (edit := next((v.step for v in later if v is not None and v.step is not victim), None)) is not None:
                    self.overwritten[victim] = value, edit
                    break
        return raised

    def _freed_step(self, record: LivePass) -> LiveStep | None:
        """Find the last step that this pass had come to, of those that an earlier one went through."""
        seen, passes = record.gradients, self._capture.log.passes
        waiting = {*record.roots, *(step.inputs[slot] for step, slot in seen.left)}.difference(seen.arrived)
        behind = [v for v in waiting or ancestry(record.roots) if v.step.inputs and v.live.requires_grad]
        passed = [
            v for v in behind if any(v in earlier.gradients.arrived for earlier in passes if earlier is not record)
        ]
        return max((value.step for value in passed or behind), key=lambda step: step.position, default=None)

    def _note_results(self, record: LivePass, inner: InnerPass, results: Sequence[Any], creates: bool) -> None:
        given = [(value, result) for value, result in zip(inner.sources, results, strict=True) if result is not None]
        if not given:
            return
        also = [*inner.roots, *filter(None, inner.seeds)]
        step = self._values.adopt("paddle.grad", [result for _, result in given], record.stack, also)
        step.during = record
        step.derivative_of = _first_nonfinite(record.gradients) or record.roots[0].step
        if creates:
            assert step.call is not None
            step.call.function = InnerPass(inner.roots, inner.seeds, [value for value, _ in given])
        else:
            step.tapes = frozenset()
        for value in step.outputs:
            value.derived = True
            value.live.from_gradient = not creates
        outputs = iter(step.outputs)
        record.results = [None if result is None else next(outputs) for result in results]


def _first_nonfinite(seen: LiveGradients) -> LiveStep | None:
    return next((step for (step, _), stats in seen.left.items() if stats is not None and not stats.is_finite), None)
