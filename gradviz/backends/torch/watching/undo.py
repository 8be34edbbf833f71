"""Choosing what to copy before a training step, so that it can be undone.

A regular step takes all its passes before its one update. If it goes bad, it is stopped before that update, so a large
model's weights and optimizer state need no copy. They are copied during the first step, whose form is not yet known,
and during every step once one has been irregular. What that does not foresee, such as an update that itself makes a
NaN, goes back to the `Fallback`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from itertools import islice
from operator import is_
from typing import Any

import torch
from torch import Tensor

from gradviz.backends.torch.copies import is_unchanged
from gradviz.backends.torch.forward.calls import tensors_in
from gradviz.backends.torch.forward.keras_hooks import global_seed_state
from gradviz.backends.torch.randomness import Restore, generator_state, streams_state
from gradviz.backends.torch.shard_internals import local_part
from gradviz.backends.torch.watching import internals
from gradviz.backends.torch.watching.attributes import modules_state, settings_state, statistics_state
from gradviz.backends.torch.watching.fallback import Fallback, Slots
from gradviz.backends.torch.watching.hooks import keras_on_torch
from gradviz.backends.torch.watching.inventory import Inventory
from gradviz.backends.torch.watching.norms import flaws_of
from gradviz.backends.torch.watching.room import Room
from gradviz.backends.torch.watching.snapshot import Snapshot, has_elements
from gradviz.backends.torch.watching.writes import WriteDetector
from gradviz.record.backend import Team
from gradviz.record.eager.soundness import Soundness
from gradviz.record.readings import Reading
from gradviz.record.rehearsal.objects.contents import own_state
from gradviz.record.renewal import NO_ROOM, SMALL_MODEL

LARGEST_COPY = 2**28  # bytes copied in advance: of the weights before the first step, and of any batch
_SMALL_TENSOR = 2**16  # bytes; a tensor outside any model, such as a running mean, is copied up to this size
_MOST_SMALL_TENSORS = 64  # a notebook may hold thousands that the step never touches

_NOT_UNDONE = (
    "The step was undone only in part: it wrote by hand to a large tensor of which there is no copy, and that change "
    "stays."
)


class Backup:
    """Saves what each training step may change, and knows whether that is enough to undo it."""

    def __init__(self, inventory: Inventory) -> None:
        self.is_thorough = True  # the step looks at all that it may have spoiled, whatever that costs
        self.soundness = Soundness(flaws_of)
        self._inventory = inventory
        self._room = Room()
        self._snapshot = Snapshot(None, self._room)
        self._detector = WriteDetector()
        self._edited: set[int] = set()  # the ids of tensors that a step has written to by hand
        self._is_irregular = False  # some step has gone on after an update, or had one inside a pass
        self._has_optimizer = False
        self._copies_weights = True
        self._has_updated = False  # an update has begun
        self._has_ended_update = False
        self._fallback = Fallback(inventory)
        self._unsaved: list[Any] = []  # the tensors and optimizers that the step has changed, and has not saved
        self._steps_back: int | None = None  # set once the step goes back to the fallback
        self._passes_seen = 0  # the number of steps that had one
        self._weights: tuple[list[Tensor], int] = [], 0

    @property
    def is_first(self) -> bool:
        return not self._passes_seen

    @property
    def is_routine(self) -> bool:
        """Say whether the step relies on the fallback, and may leave out whatever only makes its undoing exact."""
        return not (self.is_thorough or self._copies_weights) and self._fallback.renewal.step is not None

    def begin(self, arguments: object, reading: Reading, team: Team | None) -> None:
        """Save the state before a step. Tensors that are too large to copy get a `WriteDetector`."""
        inventory = self._inventory
        with internals.unobserved():
            self._snapshot = Snapshot(self._snapshot, self._room)
            self._unsaved, self._steps_back = [], None
            self._has_updated = self._has_ended_update = False
            weights, size = self._weights_and_size()
            others = _usable(inventory.tensors.values())
            batch = _usable(tensors_in(arguments))
            buffers = _usable(inventory.buffers())
            is_small = size <= (LARGEST_COPY if self.is_first else SMALL_MODEL)
            is_by_hand = not (self._has_optimizer or inventory.optimizers)
            self._copies_weights = is_small or self.is_first or self._is_irregular or is_by_hand
            self._keep_objects()
            if self._fallback.was_overtaken():
                self.soundness.forget()
                self._fallback.renewal.is_wanted |= team is None  # one worker cannot decide it alone
            renewal = self._fallback.renewal
            if not (is_small or self.is_first):
                if renewal.is_wanted or (self._passes_seen == 1 and renewal.step is None):
                    edited = [each for each in (*weights, *others) if id(each) in self._edited]
                    self._fallback.renew(reading.step, weights, [*buffers, *edited], self._snapshot.spare)
                renewal.plan(reading.step, team)
            self.is_thorough = is_small or self.is_first or reading.is_sampled or renewal.is_wanted
            small = (each for each in others if _size(each) <= (SMALL_MODEL if self.is_first else _SMALL_TENSOR))
            everything = [*weights, *others, *batch]
            copied = [*buffers, *islice(small, _MOST_SMALL_TENSORS)]
            copied += [each for each in everything if id(each) in self._edited]
            if is_small:
                copied += weights
            if sum(map(_size, batch)) <= LARGEST_COPY:
                copied += batch
            self._snapshot.keep_leaves([*everything, *buffers])
            self._snapshot.copy(copied)
            if is_small or self._is_irregular:
                self._snapshot.copy_gradients(self._snapshot.gradients())
            # The first step may hold the set-up, whose writes by hand do not come again. The second one tells.
            is_learning = self._passes_seen < 2
            if is_learning:
                self._edited = set()
            copies = self._snapshot.copies
            marked = [each for each in everything if is_learning or id(each) not in copies]
            self._detector = WriteDetector(marked, reading.is_sampled or is_learning)

    def keep_new(self) -> None:
        """Save the models and optimizers that the step itself has made. Their first forward pass has already run."""
        with internals.unobserved():
            for module in self._inventory.modules:
                if any(id(buffer) not in self._snapshot.copies for buffer in module.buffers(recurse=False)):
                    self._snapshot.keep(statistics_state, module)
            self._copies_weights = self._fallback.renewal.is_wanted = self.is_thorough = True
            self._keep_objects()

    def before_pass(self, leaves: Sequence[Tensor], accumulates: bool, shares_buckets: bool) -> None:
        """Save the leaves of a pass, and the gradients that it will overwrite.

        With `shares_buckets`, DDP writes the new gradients into the memory of the last step's.
        """
        if self._has_updated:
            self._is_irregular = self._copies_weights = True
        with internals.unobserved():
            snapshot = self._snapshot
            snapshot.keep_leaves(leaves)
            if self._copies_weights:
                self._copy(leaves)
            if accumulates:
                pairs = snapshot.gradients()
                snapshot.copy_gradients((leaf, grad) for leaf, grad in pairs if shares_buckets or leaf.grad is grad)

    def before_update(self, optimizer: Any, weights: Sequence[Tensor], slots: Slots, is_regular: bool) -> None:
        """Save the weights and the optimizer's state, or note that only the fallback can undo the step from now on."""
        self._has_optimizer = True
        if self._has_ended_update or not is_regular:
            self._is_irregular = self._copies_weights = True
        is_keras = not isinstance(optimizer, torch.optim.Optimizer)
        trained = [each for each in weights if each.requires_grad] + ([] if is_keras else [optimizer])
        if self._fallback.renewal.step is not None and not self._fallback.covers(trained):
            self._copies_weights = self._fallback.renewal.is_wanted = self.is_thorough = True
        self._fallback.note_update(optimizer, weights, slots)
        with internals.unobserved():
            if self._copies_weights:
                if not is_keras:
                    self._snapshot.keep(own_state, optimizer)
                self._copy(_usable([*weights, *slots()]))
                self._detector.drop(weights)  # the optimizer's own writes are no edits by hand
            else:
                self._note_edits()
                self._unsaved += trained
                self._detector = WriteDetector()
        self._has_updated = True

    def after_update(self) -> None:
        """Note that an update has ended, so that another is no part of it, as a wrapped optimizer's is."""
        self._has_ended_update = True

    def keep(self, state: Callable[[Any], Restore] | None, owner: Any, tensors: Iterable[Tensor]) -> None:
        """Save an object's state, if `state` is given, and the elements of these tensors."""
        with internals.unobserved():
            if state is not None:
                self._snapshot.keep(state, owner)
            self._copy(_usable(tensors))

    def spoiled(self, weights: Sequence[Tensor], state: Sequence[Tensor] = ()) -> list[Tensor]:
        """List the weights that the step has made NaN or Inf, and the tensors of `state` that any step has."""
        copies = self._snapshot.copies
        return self.soundness.spoiled([*weights, *state], {id(w): copies[id(w)][1] for w in weights if id(w) in copies})

    def has_moved(self, weight: Tensor) -> bool:
        """Say whether the step has written to a weight, as far as its copy or its version shows."""
        with internals.unobserved():
            if (pair := self._snapshot.copies.get(id(weight))) is not None and weight.layout is torch.strided:
                return not is_unchanged(local_part(weight).data, pair[1])
            return bool(self._detector.written([weight]))

    def changed(self, tensors: Iterable[Tensor]) -> list[int]:
        """List the ids of the tensors that differ from their copies."""
        with internals.unobserved():
            pairs = {id(each): pair for each in tensors if (pair := self._snapshot.copies.get(id(each)))}
            dense = ((key, pair) for key, pair in pairs.items() if pair[0].layout is torch.strided)
            return [key for key, pair in dense if not is_unchanged(*pair)]

    def end(self, has_pass: bool) -> None:
        """Find the step's writes by hand. Those of code between the training steps are no habit to provide for."""
        edited = set(self._edited)
        with internals.unobserved():
            self._note_edits()
        if has_pass:
            self._passes_seen += 1
            self._fallback.end_step()
        else:
            self._edited = edited
        self._room.end_step(self._has_updated or (has_pass and not self._inventory.optimizers))

    def undo(self, reading: Reading, team: Team | None) -> None:
        """Put back the state from before the step, or else choose the fallback. Every worker must call it.

        An older state waits for `settle` if the present one is sound, since that is nearer to what the step ran on.
        """
        fallback = self._fallback
        with internals.unobserved():
            self._snapshot.restore()
            is_spoiled = self.soundness.is_still_spoiled()
            is_needed = is_spoiled or any(fallback.covers([each]) for each in self._unsaved)
            self._steps_back = fallback.renewal.steps_back(reading.step, is_needed, team)
            if self._steps_back is not None and (is_spoiled or not self._steps_back):
                fallback.restore(drops_gradients=False)
        reading.steps_back = self._steps_back or 0
        if self._unsaved and not (self._steps_back is not None and fallback.covers(self._unsaved)):
            reading.lost = NO_ROOM if fallback.renewal.step is None and self._has_updated else _NOT_UNDONE

    def settle(self) -> None:
        """Undo the step once more, since its check may have bound names to other tensors, and go back for good."""
        with internals.unobserved():
            self._snapshot.restore()
            if self._steps_back is not None:
                self._fallback.restore(drops_gradients=self._steps_back > 0)
        self.soundness.forget()
        self._fallback.renewal.is_wanted = True

    def let_go(self) -> None:
        self._snapshot.let_go()
        self._detector, self._unsaved = WriteDetector(), []

    def _weights_and_size(self) -> tuple[list[Tensor], int]:
        """List the models' weights, and count their bytes. Both are found anew only when the weights are others."""
        weights = self._inventory.parameters()
        known, _ = self._weights
        if self._passes_seen < 2 or len(known) != len(weights) or not all(map(is_, known, weights)):
            weights = _usable(weights)
            self._weights = weights, sum(map(_size, weights))
        return self._weights

    def _keep_objects(self) -> None:
        inventory, snapshot = self._inventory, self._snapshot
        snapshot.keep(streams_state, None)
        for generator in inventory.generators:
            snapshot.keep(generator_state, generator)
        if (keras := keras_on_torch()) is not None:
            snapshot.keep(global_seed_state, keras)
        snapshot.keep(modules_state, inventory.modules)
        for scheduler in inventory.schedulers:
            snapshot.keep(own_state, scheduler)
        for optimizer in inventory.optimizers.values():
            if hasattr(optimizer, "param_groups"):  # its constructor may have raised
                snapshot.keep(own_state if self._copies_weights else settings_state, optimizer)
                snapshot.copy(g["lr"] for g in optimizer.param_groups if isinstance(g.get("lr"), torch.Tensor))

    def _copy(self, tensors: Sequence[Tensor]) -> None:
        self._note_edits(tensors)
        self._snapshot.copy(tensors)

    def _note_edits(self, among: Iterable[Tensor] | None = None) -> None:
        """Find the tensors that the step wrote to by hand, so that later steps copy them."""
        written = self._detector.written(among)
        self._detector.drop(written)
        for tensor in written:
            if id(tensor) not in self._edited:  # and the rest of its model: a decay does not show in a zero bias
                owner = self._inventory.owner_of(tensor)
                self._edited.update([id(tensor)], map(id, () if owner is None else owner.parameters()))
            if id(tensor) not in self._snapshot.copies:
                self._unsaved.append(tensor)


def _usable(tensors: Iterable[Tensor]) -> list[Tensor]:
    return [tensor for tensor in tensors if has_elements(tensor)]


def _size(tensor: Tensor) -> int:
    return int(tensor.numel() * tensor.element_size())
