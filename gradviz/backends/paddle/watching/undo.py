"""Saving what a training step may change, as `Precautions` decides, and putting it back."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import paddle

from gradviz.backends.paddle import internals
from gradviz.backends.paddle.forward.calls import tensors_in
from gradviz.backends.paddle.internals import Tensor
from gradviz.backends.paddle.state import Restore, State, attributes, gradient_of, put_gradient
from gradviz.backends.paddle.watching.inventory import Inventory
from gradviz.backends.paddle.watching.readings import flaws_among, squares_of
from gradviz.record.eager.precautions import Precautions
from gradviz.record.eager.soundness import Flaws
from gradviz.record.readings import Reading
from gradviz.record.renewal import NO_ROOM


class Backup:
    """Saves what each training step may change, and puts it back."""

    def __init__(self, inventory: Inventory) -> None:
        self.precautions = Precautions(self._flaws_of)
        self._inventory = inventory
        self._state = State()  # from before the running step
        self._older = State()
        self._covered: set[int] = set()  # the ids of the optimizers in the older copy
        self._squares: dict[int, float] = {}  # the weights' squared norms at the last look, by id, to show writes
        self._size = 0  # of the weights, in bytes
        self._is_edited = False  # the last thorough step wrote to weights by hand
        self._has_weights = True  # the running step has copied them all
        self._untrained: list[Tensor] = []
        self._statistics: list[Tensor] = []  # of normalisation, which a forward pass may spoil under a finite loss
        self._passes = self._updates = 0
        self._is_undone = False

    def begin(self, reading: Reading) -> None:
        """Save the random streams and buffers, and the weights if the step may need them."""
        precautions = self.precautions
        self._passes = self._updates = 0
        if reading.is_sampled or precautions.is_learning:
            self._size = _size(self._inventory.leaves())
        precautions.begin(reading, self._size, self._is_edited, partial(self._renew, reading.step), None)
        self._has_weights = precautions.copies_weights
        self._state.keep_streams()
        self._keep(self._inventory.buffers)
        if self._has_weights:
            self._keep(self._inventory.leaves())
        if precautions.is_thorough and not precautions.is_small:
            self._is_edited = False
            self._are_written(self._inventory.weights())

    def keep_new(self) -> None:
        """Save the models that the step itself has made. Their first forward pass has already run."""
        self.precautions.note_newcomer()
        self._has_weights = True
        self._keep(self._inventory.weights())
        for _, model in self._inventory.models:
            self._state.keep(_statistics, model)

    def keep_attributes(self, owner: Any) -> None:
        """Save an optimizer, a scheduler, a scaler or a metric, with the elements of its tensors."""
        if self._state.keep(attributes, owner):
            self._keep(tensors_in(vars(owner)))

    def keep_gradient(self, parameter: Tensor, is_cleared: bool) -> None:
        """Save the `.grad` that a pass adds to. One that is known to be zeros or None needs no copy."""
        self._state.keep(_no_gradient if is_cleared else gradient_of, parameter)

    def before_pass(self) -> None:
        """Note a pass that follows an update, and what the step has written by hand before its first one."""
        precautions = self.precautions
        if self._updates or (self._passes and not self._inventory.optimizers):
            precautions.note_irregular()
        if not self._passes and not precautions.is_first:
            self.note_edits()
        if not self._passes and precautions.is_thorough:
            self._untrained, self._statistics = self._inventory.untrained(), self._inventory.statistics()
            precautions.note_untrained([*self._untrained, *self._statistics])
        self._passes += 1

    def before_update(self, optimizer: Any, may_skip: bool) -> None:
        """Save an optimizer, if need be. An update that a scaler skips may still set up its state."""
        if self.precautions.has_older_copy and id(optimizer) not in self._covered:
            self.precautions.note_newcomer()
        if self.precautions.copies_weights or may_skip:
            self.keep_attributes(optimizer)
        self._updates += 1

    def exposed_weights(self) -> list[Tensor]:
        """List the statistics, and now and then, or if the steps write by hand, the weights that are not trained."""
        return [*self._statistics, *(self._untrained if self.precautions.is_thorough or self._is_edited else ())]

    def end(self, has_pass: bool) -> None:
        """Count the step. Code between the steps may have loaded weights, which the older copy must not take back."""
        self.precautions.end(has_pass)
        if not has_pass and self._are_written(self._inventory.trained()):
            self.precautions.want_renewal()

    def note_edits(self) -> None:
        """On a thorough step, find writes to the weights since the last look, so that the next steps copy them."""
        if self.precautions.is_thorough and not self.precautions.is_small:
            self._is_edited |= self._are_written(self._inventory.weights())

    def undo(self, reading: Reading) -> None:
        """Put back the state from before the step, or else choose the older copy."""
        is_written = self._updates > 0 or self._is_edited or self._are_written(self._inventory.weights())
        is_unsaved = is_written and not self._has_weights
        self._state.restore()
        self.precautions.go_back(reading, is_unsaved, self._older.restore, None)
        if is_unsaved and self.precautions.steps_back is None:
            reading.lost = NO_ROOM
        self._is_undone = True

    def settle(self) -> None:
        """Go back to the older copy for good, if `undo` has chosen it, and let go of the step's own."""
        if (steps_back := self.precautions.steps_back) is not None:
            self._older.restore()
            for weight in self._inventory.trained() if steps_back else ():
                put_gradient(weight, None)
        if self._is_undone:
            self._is_undone = False
            self.precautions.start_afresh()
        self._state.clear()

    def _keep(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            self._state.keep(_contents, tensor)

    def _renew(self, step: int) -> None:
        """Make the older copy: the weights, buffers, optimizers and schedulers, on the host."""
        inventory = self._inventory
        optimizers = list(inventory.optimizers.values())
        schedulers = [each for optimizer in optimizers for each in vars(optimizer).values() if _is_scheduler(each)]
        held = tensors_in([vars(optimizer) for optimizer in optimizers])
        tensors = list({id(each): each for each in (*inventory.leaves(), *inventory.buffers, *held)}.values())

        def copy() -> None:
            for owner in (*optimizers, *schedulers):
                self._older.keep(attributes, owner)
            for tensor in tensors:
                self._older.keep(_host_contents, tensor)
            self._covered = set(map(id, optimizers))

        self._older.clear()
        is_on_host = all(each.place.is_cpu_place() for each in tensors)
        self.precautions.renewal.renew(step, _size(tensors), is_on_host, copy)

    def _are_written(self, tensors: Sequence[Tensor]) -> bool:
        """Say whether one of these has changed since the last look. `set_value` leaves no other mark."""
        before = dict(self._squares)
        self._flaws_of(tensors)
        pairs = ((before[id(each)], self._squares[id(each)]) for each in tensors if id(each) in before)
        return any(old != new and not math.isnan(old) for old, new in pairs)

    def _flaws_of(self, tensors: Sequence[Tensor]) -> Flaws:
        squares = squares_of(tensors)
        self._squares |= zip(map(id, tensors), squares, strict=True)
        return flaws_among(tensors, squares)


def _no_gradient(parameter: Tensor) -> Restore:
    """Give what clears a gradient again."""
    return parameter.clear_gradient if parameter.grad is not None else partial(put_gradient, parameter, None)


def _contents(tensor: Tensor) -> Restore:
    """Save a tensor's elements in a copy on its device."""
    return partial(tensor.set_value, tensor.detach().clone()) if internals.has_elements(tensor) else lambda: None


def _host_contents(tensor: Tensor) -> Restore:
    return partial(tensor.set_value, tensor.numpy()) if internals.has_elements(tensor) else lambda: None


def _statistics(model: Any) -> Restore:
    """Give what resets a model's running statistics if they are not finite. It is for want of a copy."""

    def restore() -> None:
        for path, tensor in model.named_parameters():
            first = internals.FIRST_STATISTICS.get(path.rpartition(".")[2])
            if first is not None and not tensor.isfinite().all():
                tensor.set_value(paddle.full_like(tensor, first))

    return restore


def _is_scheduler(candidate: object) -> bool:
    return issubclass(type(candidate), paddle.optimizer.lr.LRScheduler)


def _size(tensors: Iterable[Tensor]) -> int:
    return sum(int(each.size) * each.element_size() for each in tensors if internals.has_elements(each))
