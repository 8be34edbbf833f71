"""The updates of one training step: whether there were any, how far they went, and whether they were sound."""

from __future__ import annotations

from collections.abc import Container, Sequence
from functools import partial
from heapq import nsmallest
from typing import Any

import numpy as np
import paddle

from gradviz.backends.paddle import internals
from gradviz.backends.paddle.internals import Tensor
from gradviz.backends.paddle.measure import on_host
from gradviz.backends.paddle.watching.readings import sample_tensors
from gradviz.backends.paddle.watching.undo import Backup
from gradviz.record.eager.changes import Changes
from gradviz.record.eager.soundness import may_overflow
from gradviz.record.readings import Reading

_WITNESSES = 4  # so many small weights are copied, to show an update by hand


class Updates:
    """Fills in what a reading says of the weights and of the optimizer's state."""

    def __init__(self, reading: Reading, backup: Backup) -> None:
        self._has_any = False  # an optimizer or a loss scaler has ended the step
        self._has_huge_gradient = False
        self._reading = reading
        self._backup = backup
        self._by_optimizer = Changes(sample_tensors)
        self._by_hand = Changes(sample_tensors)
        self._trained: dict[int, Any] = {}  # by id
        self._updated: set[int] = set()
        self._witnesses: list[tuple[Any, Any]] = []  # a weight, and its copy

    def after_pass(self, pairs: Sequence[tuple[Any, Any]], accumulates: bool, held: Container[int]) -> None:
        """Prepare for an update by hand of these weights, each with its gradient. Optimizers have those in `held`."""
        pushed = [pair for pair in pairs if pair[1] is not None and pair[0].is_leaf]
        weights = [weight for weight, _ in pushed]
        self._trained |= zip(map(id, weights), weights, strict=True)
        self._backup.precautions.soundness.note(
            weight for weight in weights if weight.persistable and id(weight) not in held
        )
        if accumulates and not self._witnesses:
            smallest = nsmallest(_WITNESSES, weights, key=lambda weight: weight.size)
            self._witnesses = [(weight, weight.detach().clone()) for weight in smallest if weight.persistable]
        if self._reading.is_sampled:
            self._by_hand.note(pushed)

    def note_squares(self, gradients: Sequence[Tensor], squares: Sequence[float]) -> None:
        """Note whether a gradient, given its squared norm, may overflow in the optimizer's state."""
        large = ((square, each) for square, each in zip(squares, gradients, strict=True) if square > 1)
        self._has_huge_gradient |= any(may_overflow(square, each.dtype == paddle.float16) for square, each in large)

    def note_rescaling(self) -> None:
        """Note that a loss scaler ends the step, with or without an update."""
        self._has_any = True

    def begin(self, optimizer: Any) -> list[Tensor]:
        """Prepare for an optimizer's update, and list its weights."""
        self._has_any = True
        self._backup.before_update(optimizer, may_skip=self._reading.bad_gradient)
        weights = [each for each in internals.optimizer_parameters(optimizer) if not each.stop_gradient]
        self._backup.precautions.soundness.note(weights, partial(_state_of, optimizer))
        if self._reading.is_sampled and not self._reading.bad_gradient:
            self._by_optimizer.note([(weight, weight.grad) for weight in weights if weight.grad is not None])
        return weights

    def end(self, optimizer: Any, weights: list[Tensor]) -> None:
        """Look at what an optimizer has just written.

        Its state is larger than the weights, so a large model's is read only now and then, or after a huge gradient.
        """
        own = set(map(id, weights))
        state = _state_of(optimizer) if self._backup.precautions.is_thorough or self._has_huge_gradient else []
        spoiled = set(map(id, self._backup.precautions.soundness.spoiled([*weights, *state])))
        self._updated |= own
        self._reading.bad_weight |= not spoiled.isdisjoint(own)
        self._reading.bad_state |= bool(spoiled) and not self._reading.bad_weight

    def finish(self) -> None:
        """Look at the weights that the step's own lines may have written, after an optimizer or in place of one."""
        reading, backup = self._reading, self._backup
        reading.only_accumulates = not self._has_any and self._gradients_wait()
        if self._updated and self._trained.keys() <= self._updated:
            backup.note_edits()
        if not reading.only_accumulates:
            is_thorough = backup.precautions.is_thorough
            weights = [each for key, each in self._trained.items() if is_thorough or key not in self._updated]
            reading.bad_weight |= bool(backup.precautions.soundness.spoiled([*weights, *backup.exposed_weights()]))

    def changes(self) -> dict[int, float]:
        """Give the relative change of each weight that a sampled step has updated, by its id."""
        if self._has_any:
            return self._by_optimizer.measure()
        by_hand = self._by_hand.measure()
        return by_hand if any(by_hand.values()) else {}

    def _gradients_wait(self) -> bool:
        """Say whether the step has left its gradients in `.grad`, and made no update by hand."""
        gradients = (on_host(weight.grad) for weight, _ in self._witnesses if weight.grad is not None)
        are_waiting = any(gradient is not None and gradient.any() for gradient in gradients)
        return are_waiting and all(np.array_equal(weight.numpy(), copy.numpy()) for weight, copy in self._witnesses)


def _state_of(optimizer: Any) -> list[Tensor]:
    return [tensor for _, _, tensor in internals.optimizer_state(optimizer)]
