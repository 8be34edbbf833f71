"""PyTorch's `Guard`, which holds what `watch` must remember from one training step to the next."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial

from gradviz.backends.torch.watching.bindings import (
    Binding,
    bindings_in_sight,
    bindings_state,
    bound_tensors,
    successors,
)
from gradviz.backends.torch.watching.hooks import listening
from gradviz.backends.torch.watching.inventory import Inventory
from gradviz.backends.torch.watching.replicas import Workers
from gradviz.backends.torch.watching.training_step import TrainingStep
from gradviz.backends.torch.watching.undo import Backup
from gradviz.backends.torch.watching.weights import Weights
from gradviz.record.backend import Team
from gradviz.record.readings import Reading, StepCall


class TorchGuard:
    """Gives each step a `TrainingStep`, which the hooks call, and keeps what outlasts that."""

    def __init__(self, wrt: object, names: Callable[[], Mapping[str, object]]) -> None:
        self._names = names
        self._bindings: list[Binding] = []
        self._inventory = Inventory(names)
        self._backup = Backup(self._inventory)
        self._weights = Weights(wrt, self._inventory)
        self._team: Workers | None = None
        self._reading = Reading(False)
        self._had_pass = False  # in the last step, which all workers then took together
        self._is_undone = False

    @contextmanager
    def around(self, call: StepCall, reading: Reading) -> Iterator[None]:
        self._inventory.note_arguments(call.args)
        if reading.is_sampled or self._inventory.is_stale:
            self._inventory.refresh()
            self._weights.begin()
            self._bindings = bindings_in_sight(call.function, self._names())
        self._reading = reading
        if self._team is not None and self._team.may_part:
            self._team = None
        self._backup.begin((call.args, call.kwargs, call.batch), reading, self._team if self._had_pass else None)
        self._backup.keep(bindings_state, self._bindings, ())
        bound = bound_tensors(self._bindings)
        step = TrainingStep(reading, self._inventory, self._backup, self._weights, self._team)
        try:
            with listening(step):
                yield
        finally:
            self._team = step.team
            step.finish(partial(successors, self._bindings, bound))
            self._had_pass = reading.has_pass
            if not reading.has_pass:  # code between loops may have made another model
                self._weights.expect_others()
            self._backup.end(reading.has_pass)
            self._complete(reading, step)
            self._inventory.end_step()
            if step.has_raised_alone:
                self._backup.undo(reading, None)
                self._backup.settle()

    def undo(self, call: StepCall) -> None:
        self._backup.undo(self._reading, self._team)
        self._is_undone = True
        self._inventory.expect_changes()

    def accept(self) -> None:
        if self._is_undone:
            self._is_undone = False
            self._backup.settle()
        self._backup.let_go()

    def team(self) -> Team | None:
        return self._team

    def _complete(self, reading: Reading, step: TrainingStep) -> None:
        """Fill in the reading, and drop the models and optimizers that turned out to be unrelated."""
        norms = step.reader.norms
        self._weights.note_reached(norms)
        if norms and (
            reading.is_sampled or reading.bad_loss or reading.bad_gradient or reading.bad_weight or reading.bad_state
        ):
            self._weights.describe(reading, norms, step.updates.changes(), step.sources.matrices)
        if norms and self._inventory.unconfirmed:
            self._inventory.drop_unrelated({*norms, *self._backup.changed(self._inventory.buffers())})
            self._weights.begin()
