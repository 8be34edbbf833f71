"""The hooks that see updates, by optimizers and by hand."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from numbers import Real
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from gradviz.backends.torch import internals
from gradviz.backends.torch.forward.calls import Call, tensors_in
from gradviz.backends.torch.forward.capture import Capture
from gradviz.backends.torch.forward.memory import Edit
from gradviz.backends.torch.log_types import TorchHolder, TorchPass, TorchValue
from gradviz.backends.torch.measure import Meter, sample_tensors
from gradviz.backends.torch.subclasses import definers_of
from gradviz.backends.torch.vocabulary import AFTER_REBINDING
from gradviz.record.cpython.patches import Patches
from gradviz.record.eager.ledger import Ledger
from gradviz.record.eager.updates import Training
from gradviz.record.log import Pace, ancestry
from gradviz.record.optimizers import Slot
from gradviz.record.passes import outer_passes
from gradviz.trace.roles import Role
from gradviz.trace.source import Stack
from gradviz.trace.stats import Array


def parameters_of(optimizer: Any) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def measured_slots(state: Iterable[tuple[str, object, TorchHolder | None]]) -> list[Slot]:
    """Measure the tensors of an optimizer's state together, so that a device is asked once."""
    meter = Meter()
    slots = [Slot(name, meter.measure(item), holder) for name, item, holder in state if isinstance(item, Tensor)]
    meter.flush()
    return slots


class UpdateHooks(Training):
    def __init__(self, capture: Capture) -> None:
        super().__init__(capture.log, Ledger(_sample_gradients))
        self._capture = capture
        self._values = capture.values
        self._thread = threading.get_ident()
        self.prepared: dict[TorchPass, list[Any]] = {}  # the optimizers that were zeroed for it
        self.originals: dict[
            TorchHolder, TorchHolder
        ] = {}  # for each result of `w = w - ...`, the first tensor of that name
        self.read_gradients: dict[TorchValue, tuple[int, TorchPass]] = {}  # each `.grad`: its tensor's id and its pass
        self.has_missed_gradient = False  # it read the `.grad` of a tensor that is no leaf
        self._zeroed: dict[int, Any] = {}  # since the last update
        self._zeroed_at: dict[int, int] = {}  # by optimizer: the log's length
        self._hooked: set[tuple[type, str]] = set()  # the scalers' methods
        self._stepping: list[tuple[Edit | None, Stack, list[Any]]] = []
        capture.writes.on_update = self.note_written

    def install(self, patches: Patches) -> None:
        patches.callback(register_optimizer_step_pre_hook(self._before_step).remove)
        patches.callback(register_optimizer_step_post_hook(self._after_step).remove)
        patches.wrap(torch.optim.Optimizer, "zero_grad", self._zero_grad)
        for scheduler in definers_of(torch.optim.lr_scheduler.LRScheduler, "step"):
            patches.wrap(scheduler, "step", self._schedule)
        self._hook_scalers(patches)
        patches.wrap(torch.amp.GradScaler, "__init__", partial(self._make_scaler, patches))

    @property
    def has_unfinished_step(self) -> bool:
        return bool(self._stepping)

    @property
    def spelling(self) -> dict[str, str]:
        """Advice that fits what this run did better than the usual one."""
        stops = (step for step in self._capture.log.steps if step.op == "no_grad")
        is_rebinding = any(step.inputs[0].live.from_gradient for step in stops)
        return AFTER_REBINDING if is_rebinding else {}

    def note_pass(self, record: TorchPass) -> None:
        self.accumulating.append(record)
        self._fresh.append(record)
        self.prepared[record] = list(self._zeroed.values())

    def note_gradients(self, record: TorchPass, sources: Sequence[TorchValue], has_graph: bool) -> None:
        """Note a pass that returns its gradients, and count it as a training step if the code is a bare descent loop.

        A pass that makes a graph is an inner one, except under `torch.func`, which always makes one.
        """
        if not has_graph:
            self._fresh.append(record)
        elif not record.is_functional or any(
            holder.live.requires_grad for holder in self._capture.log.holders if holder.versions
        ):
            return
        if any(value.live.from_gradient for value in sources) and not self._has_read_model():
            self._capture.run.note_update()  # `w = w - rate * g`, with nothing else to train

    def note_written(self, holder: TorchHolder, value: TorchValue, stack: Stack) -> None:
        """Count a write to a leaf that depends on a gradient as an update, unless it is an attack or a loading."""
        is_attack = not holder.is_variable and self._has_model() and self._is_input(holder)
        # Weights that were adapted with a graph, and are loaded into a copy of the model, are meant to go on to a loss.
        is_loaded = not (self.accumulating or holder.is_source) and value.step.op == "copy_"
        if not is_attack and not (is_loaded and value.step.inputs[-1].live.requires_grad):
            for record in self._passes_since(0):
                self.by_hand[record].append(holder)
            self._note_update([holder], stack, [value])

    def note_rebound(self, old: TorchHolder, new: TorchHolder, value: TorchValue, stack: Stack) -> None:
        self.originals[new] = self.originals.get(old, old)
        self.note_written(old, value, stack)

    def note_step(
        self, optimizer: Any, parameters: Iterable[Tensor], updated: Iterable[Tensor], stack: Stack, since: int = 0
    ) -> None:
        """Record that an optimizer which holds these parameters has changed the `updated` ones."""
        holders = [self._values.holder_of(parameter) for parameter in parameters]
        for record in self._passes_since(since):
            self.for_optimizer[record] += [h for h in holders if h.live.requires_grad] or holders
        self._note_update([self._values.holder_of(parameter) for parameter in updated], stack, [], optimizer)

    def reported(self, records: list[TorchPass]) -> list[TorchPass]:
        """Leave out the inner passes: those whose results enter a later loss, or the root of another inner pass."""
        self.mark_applied()
        if len(records) == 1:
            return records
        self._link_read_gradients(records)
        outer = set(outer_passes(records))
        behind = ancestry(root for record in records if record not in outer for root in record.roots)
        inner = {value.step.during for value in behind}
        return [record for record in records if record in outer and (record.applied or record not in inner)]

    def _link_read_gradients(self, records: list[TorchPass]) -> None:
        """Turn each `.grad` that goes into a loss into the result of an inner pass without a graph."""
        unapplied = {value: origin for value, origin in self.read_gradients.items() if not origin[1].applied}
        if not unapplied:
            return
        leaves = {value for holder in self._capture.log.holders for value in holder.versions}
        for value in list(ancestry((root for each in records for root in each.roots), leaves)):
            if value in unapplied:
                key, record = unapplied[value]
                self.inspected.discard(key)
                step = value.step
                step.op = ".grad"
                step.role = Role.OTHER
                step.inputs = list(record.roots)
                step.call = Call(None, (), {})
                step.during = record
                step.derivative_of = record.roots[0].step

    def _passes_since(self, position: int) -> list[TorchPass]:
        return [record for record in self._passes_to_apply() if record.end > position]

    def _note_update(
        self, holders: list[TorchHolder], stack: Stack, values: list[TorchValue], optimizer: Any = None
    ) -> None:
        self._zeroed = {}
        facts, contents = self.optimizer_facts.record_of(optimizer), self.ledger.applied(holders)
        self._capture.log.add_update(holders, stack, values, facts, contents)
        self._capture.run.note_update([self.originals.get(holder, holder) for holder in holders] or (None,), optimizer)

    def _has_read_model(self) -> bool:
        """Say whether an op has read a model's parameter. Under `functional_call` none does."""
        return any(holder.is_variable and holder.versions for holder in self._capture.log.holders)

    def _has_model(self) -> bool:
        return any(holder.is_variable and holder.live.requires_grad for holder in self._capture.log.holders)

    def _is_input(self, holder: TorchHolder) -> bool:
        """Say whether the run itself made the tensor, as an adversarial attack makes the input that it edits."""
        first = self.originals.get(holder, holder).versions[0].step
        return first.call is not None or bool(first.inputs)

    def _zero_grad(self, original: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        if not self._stepping or self._capture.quiet is None:
            self.optimizers[id(optimizer)] = self._zeroed[id(optimizer)] = optimizer
            self._zeroed_at[id(optimizer)] = self._capture.log.passes[-1].end if self._capture.log.passes else 0
        return original(optimizer, *args, **kwargs)

    def _before_step(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Stop recording for an optimizer's `step()`, except inside its closure."""
        if threading.get_ident() != self._thread:
            return None
        capture = self._capture
        outer = self._capture.quiet
        self.optimizers[id(optimizer)] = optimizer
        stacks = capture.run.stacks
        edit = Edit(f"{type(optimizer).__name__}.step", stacks.of_update(stacks.capture(), optimizer))
        with internals.unseen():
            capture.state.keep_object(optimizer)
            updated = _with_gradients(optimizer)
            self._read_optimizer(optimizer)
        self._expect_writes(optimizer, edit)
        self._stepping.append((outer, edit.stack, updated))
        capture.quiet = edit

        def recorded(closure: Callable[[], Any]) -> Callable[[], Any]:
            def run() -> Any:
                with capture.quietly(outer):
                    loss = closure()
                self._expect_writes(optimizer, edit)
                return loss

            return run

        wrapped = tuple(recorded(item) if position and callable(item) else item for position, item in enumerate(args))
        return wrapped, {name: recorded(x) if name == "closure" and callable(x) else x for name, x in kwargs.items()}

    def _read_optimizer(self, optimizer: Any) -> None:
        holder_of = self._values.holder_of
        state = (
            (str(name), tensor, holder_of(parameter))
            for parameter in parameters_of(optimizer)
            for name, tensor in optimizer.state.get(parameter, {}).items()
        )
        epsilon = next((group.get("eps") for group in optimizer.param_groups), None)
        record = self.optimizer_facts.note(optimizer, epsilon, lambda: measured_slots(state), _pace_of(optimizer))
        record.holders = [holder_of(parameter) for parameter in parameters_of(optimizer)]

    def _expect_writes(self, optimizer: Any, edit: Edit) -> None:
        """Save the parameters and the optimizer's state now.

        The mode sees neither a fused kernel that writes through a pointer nor a `step()` inside a backward hook.
        """
        with internals.unseen():
            self._capture.writes.keep(tensors_in([_with_gradients(optimizer), optimizer.state]), edit)

    def _after_step(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        if threading.get_ident() == self._thread and self._stepping:
            self._capture.quiet, stack, updated = self._stepping.pop()
            if not self._stepping:
                self._note_optimizer(optimizer, stack, updated)

    def _note_optimizer(self, optimizer: Any, stack: Stack, updated: list[Tensor]) -> None:
        with internals.unseen():
            since = self._zeroed_at.get(id(optimizer), 0)
            updated = updated or _with_gradients(optimizer)
            passes = self._capture.log.passes
            if passes and passes[-1].end == since:  # zeroed after the last pass, unless the code filled them again
                updated = [parameter for parameter in updated if parameter.grad is None or parameter.grad.any()]
            self.note_step(optimizer, parameters_of(optimizer), updated, stack, since)

    def _schedule(self, original: Any, scheduler: Any, *args: Any, **kwargs: Any) -> Any:
        if not internals.is_first_scheduler_step(scheduler):
            with internals.unseen():
                self._capture.state.keep_object(scheduler)
                self._capture.state.keep_object(scheduler.optimizer)
        with self._capture.quietly():
            return original(scheduler, *args, **kwargs)

    def _hook_scalers(self, patches: Patches) -> None:
        for name, hook in (("scale", self._scale), ("step", self._scaler_step), ("update", self._scaler_update)):
            for scaler in definers_of(torch.amp.GradScaler, name):
                if (scaler, name) not in self._hooked:
                    self._hooked.add((scaler, name))
                    patches.wrap(scaler, name, hook)

    def _make_scaler(self, patches: Patches, original: Any, *args: Any, **kwargs: Any) -> None:
        """Hook the scaler's class, which the code may just have defined or imported."""
        self._hook_scalers(patches)
        original(*args, **kwargs)

    def _scale(self, original: Any, scaler: Any, *args: Any, **kwargs: Any) -> Any:
        with internals.unseen():
            self._capture.state.keep_object(scaler)
        scaled = original(scaler, *args, **kwargs)
        loss = self._values.known(next(iter((*args, *kwargs.values()))))
        result = self._values.known(scaled)
        if loss is not None and result is not None and loss is not result:
            with self._capture.quietly():
                self._capture.log.scaled_losses[result] = (loss, float(scaler.get_scale()))
        return scaled

    def _scaler_step(self, original: Any, scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        updates = len(self._capture.log.updates)
        result = original(scaler, optimizer, *args, **kwargs)
        if len(self._capture.log.updates) == updates:  # skipped for an overflow, but still a training step
            self.optimizers[id(optimizer)] = optimizer
            self._note_optimizer(optimizer, self._capture.run.stacks.capture(), [])
        return result

    def _scaler_update(self, original: Any, scaler: Any, *args: Any, **kwargs: Any) -> Any:
        with internals.unseen():
            self._capture.state.keep_object(scaler)
        with self._capture.quietly():
            return original(scaler, *args, **kwargs)


def _sample_gradients(holders: Sequence[TorchHolder]) -> list[Array | None]:
    with internals.unseen():
        return sample_tensors([holder.live.grad if holder.live.is_leaf else None for holder in holders])


def _pace_of(optimizer: Any) -> Pace:
    """Read the learning rate. Every scheduler leaves an `initial_lr` behind."""
    rates = [group.get("lr") for group in optimizer.param_groups]
    rate = max(map(float, rates), default=None) if all(isinstance(each, Real | Tensor) for each in rates) else None
    return Pace(rate, any("initial_lr" in group for group in optimizer.param_groups))


def _with_gradients(optimizer: Any) -> list[Tensor]:
    return [parameter for parameter in parameters_of(optimizer) if parameter.grad is not None]
