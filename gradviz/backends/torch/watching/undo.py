"""Choosing what to copy before a training step, so that it can be undone.

A regular step takes all its passes before its one update. If it goes bad, it is stopped before that update, so a large
model's weights and optimizer state need no copy. They are copied during the first step, whose form is not yet known,
and during every step once one has been irregular.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from gradviz.backends.torch.copies import is_unchanged
from gradviz.backends.torch.forward.calls import tensors_in
from gradviz.backends.torch.forward.keras_hooks import global_seed_state
from gradviz.backends.torch.randomness import Restore, generator_state, streams_state
from gradviz.backends.torch.shard_internals import local_part
from gradviz.backends.torch.watching import internals
from gradviz.backends.torch.watching.hooks import keras_on_torch
from gradviz.backends.torch.watching.inventory import Inventory
from gradviz.backends.torch.watching.room import Room
from gradviz.backends.torch.watching.snapshot import (
    Snapshot,
    WriteDetector,
    has_elements,
    module_state,
    statistics_state,
)
from gradviz.record.rehearsal.objects.contents import own_state

SMALL_MODEL = 2**22  # bytes; copying so few weights costs little, so it is done before every step
LARGEST_COPY = 2**28  # bytes copied in advance: of the weights before the first step, and of any batch
_SMALL_TENSOR = 2**16  # bytes; a tensor outside any model, such as a running mean, is copied up to this size
_MOST_SMALL_TENSORS = 64  # a notebook may hold thousands that the step never touches


class Backup:
    """Saves what each training step may change, and knows whether that is enough to undo it."""

    def __init__(self, inventory: Inventory) -> None:
        self.can_undo_all = True  # all that the step has changed so far can be put back
        self._inventory = inventory
        self._room = Room()
        self._snapshot = Snapshot(None, self._room)
        self._detectors: dict[int, WriteDetector] = {}
        self._edited: set[int] = set()  # the ids of tensors that a step has written to by hand
        self.is_first = True
        self._is_irregular = False  # some step has gone on after an update, or had one inside a pass
        self._has_optimizer = False
        self._copies_weights = True
        self._has_updated = False

    def begin(self, arguments: object, is_sampled: bool) -> None:
        """Save the state before a step. Tensors that are too large to copy get a `WriteDetector`."""
        inventory = self._inventory
        with internals.unobserved():
            self._snapshot = Snapshot(self._snapshot, self._room)
            self._keep_objects()
            self.can_undo_all = True
            self._has_updated = False
            weights = _usable(inventory.parameters())
            others = _usable(inventory.tensors.values())
            batch = _usable(tensors_in(arguments))
            buffers = _usable(inventory.buffers())
            is_small = sum(map(_size, weights)) <= (LARGEST_COPY if self.is_first else SMALL_MODEL)
            self._copies_weights = is_small or self.is_first or self._is_irregular or not self._has_one_optimizer()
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
            marked = (each for each in everything if self.is_first or id(each) not in self._snapshot.copies)
            self._detectors = {id(each): WriteDetector(each, is_sampled) for each in marked}

    def keep_new(self) -> None:
        """Save the models and optimizers that the step itself has made. Their first forward pass has already run."""
        with internals.unobserved():
            for module in self._inventory.modules:
                if any(id(buffer) not in self._snapshot.copies for buffer in module.buffers(recurse=False)):
                    self._snapshot.keep(statistics_state, module)
            self._keep_objects()
            self._copies_weights = True

    def before_pass(self, leaves: Sequence[Tensor], accumulates: bool, shares_buckets: bool) -> None:
        """Save the leaves of a pass, and the gradients that it will overwrite.

        With `shares_buckets`, DDP writes the new gradients into the memory of the last step's.
        """
        self._note_work_after_update()
        with internals.unobserved():
            snapshot = self._snapshot
            snapshot.keep_leaves(leaves)
            if self._copies_weights:
                self._copy(leaves)
            if accumulates:
                pairs = snapshot.gradients()
                snapshot.copy_gradients((leaf, grad) for leaf, grad in pairs if shares_buckets or leaf.grad is grad)

    def before_update(self, weights: Sequence[Tensor], slots: Callable[[], Iterable[Any]], is_regular: bool) -> None:
        """Save the weights and the optimizer's state (`slots`), or note that the step can no longer be undone."""
        self._note_work_after_update()
        self._has_optimizer = True
        if not is_regular:
            self._is_irregular = self._copies_weights = True
        with internals.unobserved():
            if self._copies_weights:
                self._copy(_usable([*weights, *slots()]))
                for weight in weights:  # the optimizer's own writes are no edits by hand
                    self._detectors.pop(id(weight), None)
            else:
                self._note_edits(list(self._detectors))
                self.can_undo_all = False
                self._detectors = {}
        self._has_updated = True

    def keep(self, state: Callable[[Any], Restore] | None, owner: Any, tensors: Iterable[Tensor]) -> None:
        """Save an object's state, if `state` is given, and the elements of these tensors."""
        with internals.unobserved():
            if state is not None:
                self._snapshot.keep(state, owner)
            self._copy(_usable(tensors))

    def turned_nan(self, weights: Iterable[Tensor]) -> bool:
        """Say whether one of these weights holds a NaN that its copy does not, as after a bad hand-written update."""
        with internals.unobserved():
            pairs = [
                (each, self._snapshot.copies[id(each)][1]) for each in weights if id(each) in self._snapshot.copies
            ]
            pairs = [(local_part(each), copy) for each, copy in pairs if each.layout is torch.strided]
            norms = internals.norms_of([each for each, _ in pairs])
            if not pairs or not torch.stack([norm.to(norms[0].device) for norm in norms]).isnan().any():
                return False
            return any(bool(each.isnan().any() and not copy.isnan().any()) for each, copy in pairs)

    def has_moved(self, weight: Tensor) -> bool:
        """Say whether the step has written to a weight, as far as its copy or its version shows."""
        with internals.unobserved():
            if (pair := self._snapshot.copies.get(id(weight))) is not None and weight.layout is torch.strided:
                return not is_unchanged(local_part(weight).data, pair[1])
            return id(weight) in self._detectors and self._detectors[id(weight)].has_changed()

    def changed(self, tensors: Iterable[Tensor]) -> list[int]:
        """List the ids of the tensors that differ from their copies."""
        with internals.unobserved():
            pairs = {id(each): pair for each in tensors if (pair := self._snapshot.copies.get(id(each)))}
            dense = ((key, pair) for key, pair in pairs.items() if pair[0].layout is torch.strided)
            return [key for key, pair in dense if not is_unchanged(*pair)]

    def end(self, has_pass: bool) -> None:
        with internals.unobserved():
            self._note_edits(list(self._detectors))
        self.is_first &= not has_pass
        self._room.end_step(self._has_updated or (has_pass and not self._inventory.optimizers))

    def undo(self) -> None:
        with internals.unobserved():
            self._snapshot.restore()

    def let_go(self) -> None:
        self._snapshot.let_go()
        self._detectors = {}

    def _has_one_optimizer(self) -> bool:
        count = len(self._inventory.optimizers)
        return count == 1 or (count == 0 and self._has_optimizer)

    def _keep_objects(self) -> None:
        inventory, snapshot = self._inventory, self._snapshot
        snapshot.keep(streams_state, None)
        for generator in inventory.generators:
            snapshot.keep(generator_state, generator)
        if (keras := keras_on_torch()) is not None:
            snapshot.keep(global_seed_state, keras)
        for module in inventory.modules:
            snapshot.keep(module_state, module)
        for scheduler in inventory.schedulers:
            snapshot.keep(own_state, scheduler)
        for optimizer in inventory.optimizers.values():
            if hasattr(optimizer, "param_groups"):  # its constructor may have raised
                snapshot.keep(own_state, optimizer)
                snapshot.copy(g["lr"] for g in optimizer.param_groups if isinstance(g.get("lr"), torch.Tensor))

    def _note_work_after_update(self) -> None:
        if self._has_updated:
            self._is_irregular = self._copies_weights = True

    def _copy(self, tensors: Sequence[Tensor]) -> None:
        self._note_edits(map(id, tensors))
        self._snapshot.copy(tensors)

    def _note_edits(self, keys: Iterable[int]) -> None:
        """Find the tensors that the step wrote to by hand, so that later steps copy them."""
        for key in keys:
            if key in self._detectors and self._detectors[key].has_changed():
                owner = self._inventory.owner_of(self._detectors.pop(key).tensor)
                if key not in self._edited:  # and the rest of its model: a decay does not show in a zero bias
                    self._edited.update([key], map(id, () if owner is None else owner.parameters()))
                self.can_undo_all &= key in self._snapshot.copies


def _usable(tensors: Iterable[Tensor]) -> list[Tensor]:
    return [tensor for tensor in tensors if has_elements(tensor)]


def _size(tensor: Tensor) -> int:
    return int(tensor.numel() * tensor.element_size())
