"""Choosing what to copy before a training step, so that it can be undone.

A step that takes all its passes before its updates is stopped before them if it goes bad, so a large model's weights
need no copy. What that does not foresee, such as an update that itself makes a NaN, goes back to an older copy.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import paddle

from gradviz.backends.paddle import internals
from gradviz.backends.paddle.forward.calls import tensors_in
from gradviz.backends.paddle.internals import Tensor
from gradviz.backends.paddle.state import Restore, State, attributes, put_gradient
from gradviz.backends.paddle.watching.inventory import Inventory
from gradviz.backends.paddle.watching.readings import flaws_among, squares_of
from gradviz.record.eager.soundness import Flaws, Soundness
from gradviz.record.readings import Reading
from gradviz.record.renewal import NO_ROOM, SMALL_MODEL, Renewal


class Backup:
    """Saves what each training step may change, and puts it back."""

    def __init__(self, inventory: Inventory) -> None:
        self.state = State()
        self.soundness = Soundness(self._flaws_of)
        self.is_thorough = True  # the step looks at all that it may have spoiled, whatever that costs
        self._inventory = inventory
        self._renewal = Renewal()
        self._older = State()
        self._covered: set[int] = set()  # the ids of the optimizers in the older copy
        self._squares: dict[int, float] = {}  # the weights' squared norms at the last look, by id, to show writes
        self._is_small = True
        self._is_irregular = False  # some step has taken a pass after an update
        self._is_edited = False  # the last thorough step wrote to weights by hand, beside its optimizer
        self._has_weights = True  # this step has copied them
        self._steps = 0  # those that had a pass
        self._passes = self._updates = 0
        self._steps_back: int | None = None  # set once the step goes back to the older copy

    def begin(self, reading: Reading) -> None:
        """Save the random streams and buffers, and the weights if the step may need them."""
        renewal = self._renewal
        self._passes = self._updates = 0
        self._steps_back = None
        if reading.is_sampled or self._steps < 2:
            self._is_small = _size(self._inventory.leaves()) <= SMALL_MODEL
        if self._steps and not self._is_small:
            if renewal.is_wanted or (self._steps == 1 and renewal.step is None):
                self._renew(reading.step)
            renewal.plan(reading.step, None)
        is_early = self._is_small or not self._steps
        self.is_thorough = is_early or self._steps == 1 or reading.is_sampled or renewal.is_wanted
        self._has_weights = is_early or self._is_irregular or self._is_edited
        self.state.keep_streams()
        self._keep(self._inventory.buffers)
        if self._has_weights:
            self._keep(self._inventory.leaves())
        if self.is_thorough and not self._is_small:
            self._is_edited = False
            self._are_written(self._inventory.weights())

    def keep_new(self) -> None:
        """Save the models that the step itself has made. Their first forward pass has already run."""
        self._has_weights = self._renewal.is_wanted = self.is_thorough = True
        self._keep(self._inventory.weights())
        for _, model in self._inventory.models:
            self.state.keep(_statistics, model)

    def keep_attributes(self, owner: Any) -> None:
        if self.state.keep(attributes, owner):
            self._keep(tensors_in(vars(owner)))

    def before_pass(self) -> None:
        self._is_irregular |= bool(self._updates or (self._passes and not self._inventory.optimizers))
        if not self._passes and self._steps:  # the first step may hold the set-up, whose writes do not come again
            self.note_edits()
        self._passes += 1

    def before_update(self, optimizer: Any, may_skip: bool) -> None:
        """Save an optimizer, if need be. An update that a scaler skips may still set up its state."""
        is_new = self._renewal.step is not None and id(optimizer) not in self._covered
        if is_new:
            self._renewal.is_wanted = self.is_thorough = True
        if self._has_weights or is_new or may_skip:
            self.keep_attributes(optimizer)
        self._updates += 1

    def end(self, has_pass: bool) -> None:
        """Count the step. Code between the steps may have loaded weights, which the older copy must not take back."""
        self._steps += has_pass
        self._renewal.is_wanted |= not has_pass and self._are_written(self._inventory.trained())

    def note_edits(self) -> None:
        """On a thorough step, find writes to the weights since the last look, so that the next steps copy them."""
        if self.is_thorough and not self._is_small:
            self._is_edited |= self._are_written(self._inventory.weights())

    def undo(self, reading: Reading) -> None:
        """Put back the state from before the step, or else choose the older copy.

        That waits for `settle` if the present state is sound, since this is nearer to what the step ran on.
        """
        is_written = self._updates > 0 or self._is_edited or self._are_written(self._inventory.trained())
        is_unsaved = is_written and not self._has_weights
        self.state.restore()
        is_spoiled = self.soundness.is_still_spoiled()
        self._steps_back = self._renewal.steps_back(reading.step, is_unsaved or is_spoiled, None)
        if self._steps_back is not None and (is_spoiled or not self._steps_back):
            self._older.restore()
        reading.steps_back = self._steps_back or 0
        reading.lost = NO_ROOM if is_unsaved and self._steps_back is None else ""
        self._renewal.is_wanted = True
        self.soundness.forget()

    def settle(self) -> None:
        """Go back to the older copy for good, if `undo` has chosen it, and let go of the step's own."""
        if self._steps_back is not None:
            self._older.restore()
            for weight in self._inventory.trained() if self._steps_back else ():
                put_gradient(weight, None)
            self._steps_back = None
        self.state.clear()

    def _keep(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            self.state.keep(_contents, tensor)

    def _renew(self, step: int) -> None:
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
        self._renewal.renew(step, _size(tensors), all(each.place.is_cpu_place() for each in tensors), copy)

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
