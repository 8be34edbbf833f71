"""What PyTorch's backend tells the core about a run that has ended."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import numpy as np
import torch

from gradviz.backends.torch import errors, internals
from gradviz.backends.torch.backward.observer import FRAMEWORK
from gradviz.backends.torch.backward.passes import TorchDifferentiator
from gradviz.backends.torch.backward.replay import pull_through
from gradviz.backends.torch.copies import can_leave_device
from gradviz.backends.torch.forward.calls import grad_mode_kept, plain_autograd
from gradviz.backends.torch.forward.hooks import Hooks
from gradviz.backends.torch.log_types import TorchHolder, TorchPass, TorchStep, TorchValue
from gradviz.backends.torch.measure import carries_gradient, distances, sample_tensors
from gradviz.backends.torch.parameters import TorchNaming, wrt_leaves
from gradviz.backends.torch.probes import verify_ops
from gradviz.backends.torch.reader import Reader
from gradviz.backends.torch.state import State
from gradviz.backends.torch.vocabulary import CONVENTIONS, SPELLING
from gradviz.record.assemble import Measures
from gradviz.record.backend import Answers, Recorder
from gradviz.record.eager.values import hold_if_met, returned_value
from gradviz.record.edits import Edits
from gradviz.record.movement import Gauge
from gradviz.record.passes import exit_behind, pick_loss
from gradviz.record.request import read_after_run
from gradviz.record.run import Run
from gradviz.trace.model import Failure, Toggles, Trace
from gradviz.trace.roles import Role
from gradviz.trace.stats import Array, Stats

_WITHOUT_MODULE_HOOKS = (
    "A rerun may leave out the backward hooks of modules: what they do to a gradient was not checked."
)
_WITHOUT_TANGENTS = "A release does not restore a tangent that was cut: its effect on a later loss was not checked."


class TorchAnswers(Answers):
    def __init__(
        self, hooks: Hooks, result: object, error: BaseException | None, make_recorder: Callable[..., Recorder]
    ) -> None:
        super().__init__(hooks.capture.run, hooks.capture.log, result, error, hooks.capture.keeper)
        self._hooks = hooks
        self._values = hooks.capture.values
        self._make_recorder = make_recorder
        self._reader = Reader()
        self._steps: Sequence[TorchStep] = ()
        self.log.scope = None
        if hooks.update_hooks.has_unfinished_step and error is None and not self.run.was_halted:
            self.run.note_unchecked("An optimizer's `step()` raised, and the ops after it were not recorded.")
        with self.reading():
            self.keeper.tidy()
            hooks.capture.holds.flush()
            namespaces = [self.run.target.names(), *(record.names for record in self.log.passes if record.names)]
            self._naming = TorchNaming(self._values, hooks.modules, hooks.update_hooks, namespaces)
            self._returned = self._value_of_loss(pick_loss(result))
            self._wrt = read_after_run(self.run.options.wrt, wrt_leaves, error is None)

    def reading(self) -> AbstractContextManager[object]:
        return internals.unseen()

    def shape_of(self, value: TorchValue) -> tuple[int, ...]:
        data = value.live.stored()
        return (data.numel(),) if data.is_nested else tuple(data.shape)

    def stats_of(self, value: TorchValue) -> Stats | None:
        return self._reader.stats(value)

    def loss_to_differentiate(self) -> TorchValue | None:
        for _, leaf, _ in self._wrt or ():
            hold_if_met(self._values, leaf)
        self._naming.sort_plain_tensors()
        if self._returned is None:
            return None
        is_loss = self._hooks.update_hooks.leaves_loss(self._returned, self._wrt, _size, lambda p: p.requires_grad)
        return self._returned if is_loss else None

    def passes_to_report(self, own: TorchPass | None) -> list[TorchPass]:
        return self._hooks.update_hooks.reported([*self.log.passes, *filter(None, [own])])

    def name_parameters(self, records: Sequence[TorchPass]) -> Sequence[TorchHolder]:
        self._naming.choose(self._wrt, records)
        self._naming.place_parameters(self.run.stacks)
        self._naming.note_idle_flags(self.run.stacks)
        return self.log.holders

    def seed_from(self, direction: Array, root: TorchValue) -> Any:
        data = root.live.stored()
        return (
            torch.tensor(direction, device="cpu").to(root.live.device or data.device, data.dtype)
            if carries_gradient(data)
            else None
        )

    def label_leaves(self, records: Sequence[TorchPass]) -> None:
        self._naming.label_leaves()
        if records:
            self._naming.link_earlier(self.run.stacks, lambda value: carries_gradient(value.live.stored()))

    def reads_gradients(self) -> bool:
        has_hooks = any(self._values.hooks.values()) or any(step.role is Role.CUSTOM for step in self.log.steps)
        return has_hooks or bool(self._hooks.update_hooks.inspected)

    def release_graph(self, records: Sequence[TorchPass]) -> None:
        for record in records:
            if not record.by_user and not self._hooks.edits.toggles:
                self._hooks.pass_hooks.run_own(record)
        with self.reading():
            self._reader.copy_small_values(self.log.steps)
        self._hooks.let_go()
        with self.reading():
            self._hooks.capture.holds.flush()
            self._hooks.capture.holds.move_to_host(self.log.steps)
            for record in {*self.log.passes, *records}:
                record.names = {}
                if record.seeds:  # in place, since an inner pass's call shares the list
                    record.seeds[:] = [seed.cpu() if _is_on_device(seed) else seed for seed in record.seeds]
        self.result = None

    def empty_trace(self) -> Trace:
        update_hooks, distributed = self._hooks.update_hooks, self._hooks.distributed
        trace = Trace(
            FRAMEWORK, conventions=CONVENTIONS, spelling=SPELLING | update_hooks.spelling | distributed.spelling
        )
        trace.needs_every_gradient = distributed.needs_every_gradient
        return trace

    def measures(self, trace: Trace) -> Measures:
        return self._reader.measures

    def complete_nodes(self, trace: Trace, steps: Sequence[TorchStep], records: Sequence[TorchPass]) -> None:
        self._steps = steps
        self._reader.complete_nodes(trace, steps)
        self._reader.note_unread(trace, records)

    def differentiator(self, edits: Edits, as_run: bool) -> TorchDifferentiator:
        return TorchDifferentiator(self._hooks, edits, as_run, self.explained)

    def gauge(self) -> Gauge | None:
        if self._hooks.sharding.is_in_use:
            return None
        return Gauge(lambda value: value.live.stored(), lambda holder: holder.live, sample_tensors, distances)

    def is_about_missing_gradients(self, error: BaseException) -> bool:
        return errors.is_about_missing_gradients(error)

    def explained(self, failure: Failure) -> Failure:
        victim = None if failure.node is None else self._steps[failure.node]
        overwritten = self._hooks.pass_hooks.overwritten
        has_missed = self._hooks.update_hooks.has_missed_gradient
        return errors.explained(failure, victim, self.log, overwritten, has_missed)

    def verify(self, trace: Trace, steps: Sequence[TorchStep]) -> None:
        verify_ops(steps, trace, self.run, self.keeper.recall)

    def compare_compiled(self, trace: Trace, records: Sequence[TorchPass]) -> None:
        self._hooks.compare_compiled(trace)
        for call in self._hooks.compiled.calls.values():
            call.arguments = None  # copies of a batch, which may lie on a device

    def pull(self, step: TorchStep, slots: Sequence[int], arriving: Sequence[Any]) -> Sequence[Any]:
        return pull_through(step, slots, arriving)

    def has_compiled_calls(self) -> bool:
        return bool(self._hooks.compiled.calls)

    def limits_of(self, toggles: Toggles, steps: Sequence[TorchStep], records: Sequence[TorchPass]) -> list[str]:
        limits = []
        if any(step.op == internals.MODULE_HOOK_OP for step in steps):
            limits.append(_WITHOUT_MODULE_HOOKS)
        if toggles.release and any(None in record.results for record in records[:-1] if record.forward_mode):
            limits.append(_WITHOUT_TANGENTS)
        return limits

    def needs_other_workers(self) -> bool:
        return self._hooks.sharding.is_in_use

    def rerecorder(self, edits: Edits) -> Callable[[Run], Recorder] | None:
        if self._hooks.pass_hooks.has_nested_transforms or self.needs_other_workers():
            return None
        return lambda run: self._make_recorder(run, edits, self._hooks)

    @contextmanager
    def replaying(self) -> Iterator[None]:
        state = State()  # a custom Function may draw random numbers
        with internals.unseen(), grad_mode_kept(), plain_autograd(), ExitStack() as undo:
            undo.callback(state.restore)
            undo.enter_context(self._hooks.sharding.alone())
            state.keep_streams()
            yield

    def close(self) -> None:
        super().close()
        self._hooks.free()
        del self._naming, self._wrt

    def _value_of_loss(self, loss: Any) -> TorchValue | None:
        """Find the value that the code returned, also if it was a number taken out of a tensor."""
        if issubclass(type(loss), torch.Tensor):
            return returned_value(self._values, loss)
        if (left := exit_behind(loss, self.log)) is None:
            return None
        return self._values.leaf(torch.tensor(np.array(loss)), Role.CONSTANT, left, np.asarray(loss))


def _is_on_device(seed: torch.Tensor | None) -> bool:
    return seed is not None and can_leave_device(seed)


def _size(value: TorchValue) -> int:
    return int(value.live.stored().numel())
