"""The updates of one training step: what they may change is saved before, and looked at afterwards."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from gradviz.backends.torch.internals import layers_of
from gradviz.backends.torch.measure import sample_tensors
from gradviz.backends.torch.watching.fallback import Slots
from gradviz.backends.torch.watching.norms import Pairs
from gradviz.backends.torch.watching.undo import Backup
from gradviz.backends.torch.watching.writes import WriteDetector
from gradviz.record.eager.changes import Changes
from gradviz.record.eager.soundness import may_overflow
from gradviz.record.readings import Reading


class Updates:
    """Fills in what a reading says of the weights and of the optimizer's state."""

    def __init__(self, reading: Reading, backup: Backup) -> None:
        self.are_in_pass = False  # an optimizer has run inside a backward pass, and `end` is due after that
        self._reading = reading
        self._backup = backup
        self._by_optimizer = Changes(sample_tensors)
        self._by_hand = Changes(sample_tensors)
        self._running: dict[int, tuple[list[Tensor], Slots]] = {}  # by the optimizer's id
        self._updated: dict[int, Tensor] = {}  # by id
        self._since = WriteDetector()  # they were found sound

    def begin(self, optimizer: Any, pairs: Pairs, slots: Slots, is_regular: bool) -> None:
        """Prepare for an optimizer's update of these weights, each given with its gradient."""
        weights = [weight for weight, _ in pairs]
        self._backup.before_update(optimizer, weights, slots, is_regular)
        self.are_in_pass |= not is_regular
        pushed = [pair for pair in pairs if pair[1] is not None]
        self._sample(self._by_optimizer, pushed)
        self._running[id(optimizer)] = [weight for weight, _ in pushed or pairs], slots

    def expect_by_hand(self, pairs: Pairs) -> None:
        """Prepare for an update of these weights that no hook will see."""
        self._sample(self._by_hand, pairs)

    def end(self, norms: Mapping[int, tuple[Any, float]]) -> None:
        """Look at what the optimizers have just written, given the gradients' norms.

        Their state is larger than the weights, so a large model's is read only now and then, or after a huge gradient.
        """
        running, self._running = list(self._running.values()), {}
        self.are_in_pass = False
        if not running:
            return
        backup = self._backup
        backup.after_update()
        weights = [weight for weights, _ in running for weight in weights]
        is_thorough = backup.precautions.is_thorough or any(
            may_overflow(norm * norm, w.dtype is torch.float16) for w, norm in norms.values() if norm > 1
        )
        state = [each for _, slots in running for each in slots() if each.ndim] if is_thorough else []
        written = [*weights, *backup.statistics]
        own = set(map(id, written))
        spoiled = set(map(id, backup.spoiled(written, state)))
        self._reading.bad_weight |= not spoiled.isdisjoint(own)
        self._reading.bad_state |= bool(spoiled) and not self._reading.bad_weight
        self._updated |= dict(zip(map(id, weights), weights, strict=True))
        self._since = WriteDetector(list(self._updated.values()))

    def finish(self, by_hand: Iterable[Tensor], untrained: list[Tensor]) -> None:
        """Look at the weights that the step's own lines may have written, after an optimizer or in place of one.

        A large model's untrained ones are not read at each step, so their copies may be spoiled too, and do not count.
        """
        precautions = self._backup.precautions
        weights = list(self._updated.values()) if precautions.is_thorough else self._since.written()
        weights += [each for each in by_hand if id(each) not in self._updated]
        if precautions.is_small:
            weights, untrained = [*weights, *untrained], []
        self._reading.bad_weight |= bool((weights or untrained) and self._backup.spoiled(weights, untrained))

    def changes(self) -> dict[int, float]:
        """Give the relative change of each weight that a sampled step has updated, by its id."""
        by_hand = self._by_hand.measure()
        return ({} if self._updated or not any(by_hand.values()) else by_hand) | self._by_optimizer.measure()

    def _sample(self, changes: Changes, pairs: Pairs) -> None:
        if self._reading.is_sampled:
            changes.note([(weight, None if each is None else layers_of(each)[-1]) for weight, each in pairs])
