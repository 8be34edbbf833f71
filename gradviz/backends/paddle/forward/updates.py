"""The hooks that see updates, by optimizers and by hand."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import paddle

from gradviz.backends.paddle import internals
from gradviz.backends.paddle.forward.capture import Capture
from gradviz.backends.paddle.forward.values import Write, holders_near
from gradviz.backends.paddle.internals import Tensor
from gradviz.backends.paddle.log_types import LiveHolder, LivePass, LiveValue
from gradviz.backends.paddle.measure import measure, on_host
from gradviz.record.cpython.heap import with_subclasses
from gradviz.record.cpython.patches import Patches
from gradviz.record.eager.ledger import Ledger
from gradviz.record.eager.updates import Training
from gradviz.record.log import Pace
from gradviz.record.movement import sample_arrays
from gradviz.record.optimizers import Slot
from gradviz.trace.roles import Role
from gradviz.trace.source import Stack
from gradviz.trace.stats import Array


def methods_named(base: type, *names: str) -> list[tuple[type, str]]:
    """List each definition of these methods, in the class and those derived from it."""
    return [(each, name) for each in with_subclasses(base) for name in names if name in vars(each)]


def stateful_methods() -> list[tuple[type, str]]:
    """List the methods by which a training step changes a scheduler, a metric or a loss scaler."""
    return [
        *methods_named(paddle.optimizer.lr.LRScheduler, "step"),
        *methods_named(paddle.metric.Metric, "update", "reset"),
        *methods_named(paddle.amp.AmpScaler, "step", "minimize", "update", "unscale_"),
    ]


class UpdateHooks(Training):
    def __init__(self, capture: Capture) -> None:
        super().__init__(capture.log, Ledger(self._sample_gradients))
        self._capture = capture
        self._values = capture.values
        self._cleared_at: dict[int, int] = {}  # by the parameter's id: how many passes had run
        self._numbers: dict[LivePass, int] = {}  # of the passes, in their order
        capture.note_if_update = self._note_if_update

    def install(self, patches: Patches) -> None:
        for owner, name in methods_named(paddle.optimizer.Optimizer, "step", "minimize"):
            patches.wrap(owner, name, self._step)
        for owner, name in stateful_methods():
            patches.wrap(owner, name, self._save_then_call)
        patches.wrap(paddle.amp.AmpScaler, "scale", self._scale)
        patches.wrap(paddle.Tensor, "clear_gradient", self._clear)

    def note_pass(self, record: LivePass, accumulates: bool) -> None:
        self._numbers[record] = len(self._numbers)
        self._fresh.append(record)
        if accumulates:
            self.accumulating.append(record)

    def become_leaf(self, tensor: Tensor, value: LiveValue, stack: Stack) -> None:
        """Make a tensor a source. One made of `w - rate * w.grad` becomes the next version of `w`, and is no cut."""
        near = holders_near([value]) if value.live.from_gradient else ()
        old = next((h for h in near if not h.is_variable and h.versions[-1].live.shape == value.live.shape), None)
        if old is not None and self._note_if_update(old, value, stack):
            self._values.holders[id(tensor)] = old
            old.live = tensor
            value = self._values.leaf(tensor, Role.STATE, stack)
        self._values.hold(tensor, value)

    def _note_if_update(self, holder: LiveHolder, value: LiveValue, stack: Stack) -> bool:
        """Log an update if writing this value, which depends on a gradient, is one. Returns whether it is."""
        passes = self._fresh or self._group
        if not any(record.gradients.of_sources.get(holder) is not None for record in passes):
            return False
        # An adversarial example is moved along its gradient too, and that is no training step.
        is_attack = not holder.is_variable and bool(holder.versions[0].step.inputs) and self._has_model()
        if not is_attack:
            for record in self._passes_to_apply():
                self.by_hand[record].append(holder)
            self._note_update([holder], stack, [value])
        return True

    def _sample_gradients(self, holders: Sequence[LiveHolder]) -> list[Array | None]:
        samples: list[Array | None] = []
        with self._capture.busy():
            for holder in holders:  # one at a time, since reading makes a copy
                gradient = holder.live.grad if holder.live.is_leaf else None
                samples += sample_arrays([on_host(gradient) if gradient is not None and gradient.is_dense() else None])
        return samples

    def _has_model(self) -> bool:
        return any(holder.is_variable for holder in self._capture.log.holders)

    def _note_update(
        self, holders: list[LiveHolder], stack: Stack, values: list[LiveValue], optimizer: Any = None
    ) -> None:
        facts, contents = self.optimizer_facts.record_of(optimizer), self.ledger.applied(holders)
        self._capture.log.add_update(holders, stack, values, facts, contents)
        self._capture.run.note_update(holders or (None,), optimizer)

    def _clear(self, original: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        if not self._capture.is_busy:
            with self._capture.busy():
                self._values.keep(tensor)
            self._cleared_at[id(tensor)] = len(self._numbers)
        return original(tensor, *args, **kwargs)

    def _step(self, original: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        capture = self._capture
        if capture.is_quiet or not paddle.in_dynamic_mode():
            return original(optimizer, *args, **kwargs)
        stack = capture.run.stacks.of_update(capture.run.stacks.capture(), optimizer)
        parameters = internals.optimizer_parameters(optimizer)
        self.optimizers[id(optimizer)] = optimizer
        with capture.busy():
            for each in (optimizer, *filter(is_optimizer, vars(optimizer).values())):
                capture.state.keep_attributes(each)
            self._read_optimizer(optimizer, parameters)

        def note_writes() -> None:
            with capture.busy():
                for parameter in parameters:
                    self._values.note_write(parameter, Write(stack))

        def recorded(closure: Callable[[], Any]) -> Callable[[], Any]:
            def run() -> Any:
                note_writes()
                with capture.quietly(False):
                    return closure()

            return run

        args = tuple(recorded(item) if callable(item) else item for item in args)
        kwargs = {name: recorded(item) if callable(item) else item for name, item in kwargs.items()}
        with capture.busy():
            result = original(optimizer, *args, **kwargs)
            note_writes()
            self._note_step(optimizer, parameters, stack)
        return result

    def _read_optimizer(self, optimizer: Any, parameters: list[Any]) -> None:
        holders = {parameter.name: self._values.holder_of(parameter) for parameter in parameters}
        state = internals.optimizer_state(optimizer)
        slots = (Slot(name, measure(tensor), holders.get(parameter)) for name, parameter, tensor in state)
        pace = Pace(*internals.optimizer_rate(optimizer))
        record = self.optimizer_facts.note(optimizer, internals.optimizer_epsilon(optimizer), lambda: slots, pace)
        record.holders = list(holders.values())

    def _note_step(self, optimizer: Any, parameters: list[Any], stack: Stack) -> None:
        """Log an optimizer's update. `clear_grad` leaves zeros, so a gradient counts only if it came after that."""
        holders = [self._values.holder_of(parameter) for parameter in parameters]
        since = min((self._cleared_at.get(id(p), 0) for p in parameters if not p.stop_gradient), default=0)
        passes = [record for record in self._passes_to_apply() if self._numbers[record] >= since]
        trainable = [holder for holder in holders if not holder.live.stop_gradient]
        for record in passes:
            self.for_optimizer[record] += trainable or holders
        self._note_update([h for h in trainable if passes and h.live.grad is not None], stack, [], optimizer)

    def _save_then_call(self, original: Any, owner: Any, *args: Any, **kwargs: Any) -> Any:
        is_being_made = not vars(owner) or any(
            frame._function == "__init__" for frame in self._capture.run.stacks.capture().frames[-2:]
        )
        if not is_being_made:  # a scheduler's constructor takes its first step
            with self._capture.busy():
                self._capture.state.keep_attributes(owner)
        return original(owner, *args, **kwargs)

    def _scale(self, original: Any, scaler: Any, *args: Any, **kwargs: Any) -> Any:
        scaled = self._save_then_call(original, scaler, *args, **kwargs)
        loss, result = self._values.known(next(iter((*args, *kwargs.values())))), self._values.known(scaled)
        if loss is not None and result is not None and loss is not result:
            with self._capture.busy():
                self._capture.log.scaled_losses[result] = (loss, internals.loss_scale(scaler) or 1.0)
        return scaled


def is_optimizer(candidate: object) -> bool:
    return issubclass(type(candidate), paddle.optimizer.Optimizer)
