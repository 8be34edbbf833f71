"""Saving what a training step may change, as `Precautions` decides, and putting it back."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import partial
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
from gradviz.backends.torch.watching.writes import WritesByHand
from gradviz.record.backend import Team
from gradviz.record.eager.precautions import Precautions
from gradviz.record.readings import Reading
from gradviz.record.rehearsal.objects.contents import own_state
from gradviz.record.renewal import NO_ROOM

_LARGEST_COPY = 2**28  # bytes copied in advance: of the weights before the first step, and of any batch
_SMALL_TENSOR = 2**16  # bytes; a tensor outside any model, such as a running mean, is copied up to this size
_SMALL_AT_FIRST = 2**22  # and up to this one in the first step, when any may turn out to be a weight
_MOST_SMALL_TENSORS = 64  # a notebook may hold thousands that the step never touches

_NOT_UNDONE = (
    "The step was undone only in part: it wrote by hand to a large tensor of which there is no copy, and that change "
    "stays."
)


class Backup:
    """Saves what each training step may change, and knows whether that is enough to undo it."""

    def __init__(self, inventory: Inventory) -> None:
        self.precautions = Precautions(flaws_of)
        self.statistics: list[Tensor] = []  # of normalisation, which a forward pass may spoil under a finite loss
        self._inventory = inventory
        self._room = Room()
        self._snapshot = Snapshot(None, self._room)
        self._fallback = Fallback(inventory, self.precautions.renewal)
        self._by_hand = WritesByHand(inventory)
        self._weights: list[Tensor] = []  # of the models
        self._size = 0  # of those weights, in bytes
        self._has_optimizer = False
        self._has_updated = False  # an update of the running step has begun
        self._has_ended_update = False
        self._unsaved: list[Any] = []  # the tensors and optimizers that the step has changed, and has not saved

    def begin(self, arguments: object, reading: Reading, team: Team | None) -> None:
        """Save the state before a step, and follow the writes to what is too large to copy."""
        inventory, precautions = self._inventory, self.precautions
        with internals.unobserved():
            self._snapshot = Snapshot(self._snapshot, self._room)
            self._unsaved = []
            self._has_updated = self._has_ended_update = False
            self._find_weights()
            self.statistics = _usable(inventory.statistics())
            others, batch, buffers = map(
                _usable, (inventory.tensors.values(), tensors_in(arguments), inventory.buffers())
            )
            if self._fallback.was_overtaken():
                precautions.soundness.forget()
                if team is None:  # one worker cannot decide it alone
                    precautions.want_renewal()
            is_by_hand = not (self._has_optimizer or inventory.optimizers)
            precautions.begin(
                reading, self._size, is_by_hand, partial(self._renew, reading.step, others, buffers), team
            )
            self._keep_objects()
            everything = [*self._weights, *others, *batch]
            self._snapshot.keep_leaves([*everything, *buffers])
            self._copy_in_advance(others, batch, [*buffers, *self._by_hand.usual_among(everything)])
            if precautions.is_learning:
                self._by_hand.forget()
            else:
                everything = [each for each in everything if id(each) not in self._snapshot.copies]
            self._by_hand.follow(everything, is_probed=reading.is_sampled or precautions.is_learning)

    def keep_new(self) -> None:
        """Save the models and optimizers that the step itself has made. Their first forward pass has already run."""
        with internals.unobserved():
            for module in self._inventory.modules:
                if any(id(buffer) not in self._snapshot.copies for buffer in module.buffers(recurse=False)):
                    self._snapshot.keep(statistics_state, module)
            self.precautions.note_newcomer()
            self._keep_objects()

    def before_pass(self, leaves: Sequence[Tensor], accumulates: bool, shares_buckets: bool) -> None:
        """Save the leaves of a pass, and the gradients that it will overwrite.

        With `shares_buckets`, DDP writes the new gradients into the memory of the last step's.
        """
        if self._has_updated:
            self.precautions.note_irregular()
        with internals.unobserved():
            snapshot = self._snapshot
            snapshot.keep_leaves(leaves)
            if self.precautions.copies_weights:
                self._copy(leaves)
            if accumulates:
                pairs = snapshot.gradients()
                snapshot.copy_gradients((leaf, grad) for leaf, grad in pairs if shares_buckets or leaf.grad is grad)

    def before_update(self, optimizer: Any, weights: Sequence[Tensor], slots: Slots, is_regular: bool) -> None:
        """Save the weights and the optimizer's state, or note that only the fallback can undo the step from now on."""
        precautions = self.precautions
        self._has_optimizer = True
        if self._has_ended_update or not is_regular:
            precautions.note_irregular()
        is_keras = not isinstance(optimizer, torch.optim.Optimizer)
        trained = [each for each in weights if each.requires_grad] + ([] if is_keras else [optimizer])
        if precautions.has_older_copy and not self._fallback.covers(trained):
            precautions.note_newcomer()
        self._fallback.note_update(optimizer, weights, slots)
        with internals.unobserved():
            if precautions.copies_weights:
                if not is_keras:
                    self._snapshot.keep(own_state, optimizer)
                self._copy(_usable([*weights, *slots()]))
                self._by_hand.drop(weights)  # the optimizer's own writes are no edits by hand
            else:
                self._note_edits()
                self._unsaved += trained
                self._by_hand.follow(())
        self._has_updated = True
        precautions.soundness.note(weights, slots)

    def after_update(self) -> None:
        """Note that an update has ended, so that another is no part of it, as a wrapped optimizer's is."""
        self._has_ended_update = True

    def exposed_weights(self) -> list[Tensor]:
        """List what this step looks at for writes by hand: all of the models, or the weights that usually get one."""
        if self.precautions.is_thorough:
            return [*self._weights, *self.statistics]
        return self._by_hand.usual_among(self._weights)

    def keep(self, state: Callable[[Any], Restore] | None, owner: Any, tensors: Iterable[Tensor]) -> None:
        """Save an object's state, if `state` is given, and the elements of these tensors."""
        with internals.unobserved():
            if state is not None:
                self._snapshot.keep(state, owner)
            self._copy(_usable(tensors))

    def spoiled(self, weights: Sequence[Tensor], state: Sequence[Tensor] = ()) -> list[Tensor]:
        """List the weights that the step has made NaN or Inf, and the tensors of `state` that any step has."""
        copies = self._snapshot.copies
        before = {id(each): copies[id(each)][1] for each in weights if id(each) in copies}
        return self.precautions.soundness.spoiled([*weights, *state], before)

    def has_moved(self, weight: Tensor) -> bool:
        """Say whether the step has written to a weight, as far as its copy or its version shows."""
        with internals.unobserved():
            if (pair := self._snapshot.copies.get(id(weight))) is not None and weight.layout is torch.strided:
                return not is_unchanged(local_part(weight).data, pair[1])
            return self._by_hand.has_changed(weight)

    def changed(self, tensors: Iterable[Tensor]) -> list[int]:
        """List the ids of the tensors that differ from their copies."""
        with internals.unobserved():
            pairs = {id(each): pair for each in tensors if (pair := self._snapshot.copies.get(id(each)))}
            dense = ((key, pair) for key, pair in pairs.items() if pair[0].layout is torch.strided)
            return [key for key, pair in dense if not is_unchanged(*pair)]

    def end(self, has_pass: bool) -> None:
        """Find the step's writes by hand. Those of code between the training steps are no habit to provide for."""
        with internals.unobserved():
            self._note_edits()
        self._by_hand.end_step(is_typical=has_pass)
        self.precautions.end(has_pass)
        if has_pass:
            self._fallback.end_step()
        self._room.end_step(self._has_updated or (has_pass and not self._inventory.optimizers))

    def undo(self, reading: Reading, team: Team | None) -> None:
        """Put back the state from before the step, or else choose the fallback. Every worker must call it."""
        fallback, precautions = self._fallback, self.precautions
        with internals.unobserved():
            self._snapshot.restore()
            is_unsaved = any(fallback.covers([each]) for each in self._unsaved)
            precautions.go_back(reading, is_unsaved, partial(fallback.restore, drops_gradients=False), team)
        if self._unsaved and not (precautions.steps_back is not None and fallback.covers(self._unsaved)):
            reading.lost = NO_ROOM if self._has_updated and not precautions.has_older_copy else _NOT_UNDONE

    def settle(self) -> None:
        """Undo the step once more, since its check may have bound names to other tensors, and go back for good."""
        with internals.unobserved():
            self._snapshot.restore()
            if (steps_back := self.precautions.steps_back) is not None:
                self._fallback.restore(drops_gradients=steps_back > 0)
        self.precautions.start_afresh()

    def let_go(self) -> None:
        self._snapshot.let_go()
        self._by_hand.follow(())
        self._unsaved = []

    def _find_weights(self) -> None:
        """List the models' weights, and count their bytes. Both are found anew only when the weights are others."""
        weights, known = self._inventory.parameters(), self._weights
        if self.precautions.is_learning or len(known) != len(weights) or not all(map(is_, known, weights)):
            self._weights = _usable(weights)
            self._size = sum(map(_size, self._weights))

    def _renew(self, step: int, others: list[Tensor], buffers: list[Tensor]) -> None:
        edited = self._by_hand.usual_among([*self._weights, *others])
        self._fallback.renew(step, self._weights, [*buffers, *edited], self._snapshot.spare)

    def _copy_in_advance(self, others: list[Tensor], batch: list[Tensor], changing: list[Tensor]) -> None:
        """Copy what will change before any hook runs, and of the rest as much as costs little."""
        precautions = self.precautions
        is_small = precautions.is_small or (precautions.is_first and self._size <= _LARGEST_COPY)
        largest = _SMALL_AT_FIRST if precautions.is_first else _SMALL_TENSOR
        copied = [*changing, *islice((each for each in others if _size(each) <= largest), _MOST_SMALL_TENSORS)]
        if is_small:
            copied += self._weights
        if sum(map(_size, batch)) <= _LARGEST_COPY:
            copied += batch
        self._snapshot.copy(copied)
        if is_small or precautions.is_irregular:
            self._snapshot.copy_gradients(self._snapshot.gradients())

    def _keep_objects(self) -> None:
        """Save the random streams, and the attributes of modules, schedulers and optimizers."""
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
                snapshot.keep(own_state if self.precautions.copies_weights else settings_state, optimizer)
                snapshot.copy(g["lr"] for g in optimizer.param_groups if isinstance(g.get("lr"), torch.Tensor))

    def _copy(self, tensors: Sequence[Tensor]) -> None:
        self._note_edits(tensors)
        self._snapshot.copy(tensors)

    def _note_edits(self, among: Iterable[Tensor] | None = None) -> None:
        self._unsaved += [each for each in self._by_hand.find(among) if id(each) not in self._snapshot.copies]


def _usable(tensors: Iterable[Tensor]) -> list[Tensor]:
    return [tensor for tensor in tensors if has_elements(tensor)]


def _size(tensor: Tensor) -> int:
    return int(tensor.numel() * tensor.element_size())
