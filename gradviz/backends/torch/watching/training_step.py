"""Following one training step's backward passes, and deciding whether its update may run."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gradviz.backends.torch.forward import keras_hooks
from gradviz.backends.torch.forward.calls import tensors_in
from gradviz.backends.torch.forward.updates import parameters_of
from gradviz.backends.torch.internals import keras_optimized
from gradviz.backends.torch.watching import internals
from gradviz.backends.torch.watching.hooks import keras_on_torch
from gradviz.backends.torch.watching.inventory import Inventory
from gradviz.backends.torch.watching.naming import models_of
from gradviz.backends.torch.watching.norms import NormReader, Pairs
from gradviz.backends.torch.watching.replicas import Workers
from gradviz.backends.torch.watching.shards import MeshWorkers
from gradviz.backends.torch.watching.sources import Sources
from gradviz.backends.torch.watching.undo import Backup
from gradviz.backends.torch.watching.updates import Updates
from gradviz.backends.torch.watching.weights import Weights
from gradviz.record.readings import Reading
from gradviz.record.rehearsal.objects.contents import own_state


class TrainingStep:
    """The hooks' `Listener` during one training step. It raises `Abort` to stop a bad step before its update."""

    def __init__(
        self, reading: Reading, inventory: Inventory, backup: Backup, weights: Weights, team: Workers | None
    ) -> None:
        self.sources = Sources(reading.is_sampled, inventory, backup, weights, team)
        self.reader = NormReader(reading.is_sampled)
        self.updates = Updates(reading, backup)
        self.has_raised_alone = False  # its pass did, while the other workers of a sharded model wait in theirs
        self._reading = reading
        self._inventory = inventory
        self._backup = backup
        self._weights = weights
        self._scale: Any = None  # by which a loss scaler has multiplied the loss
        self._is_in_pass = False
        self._has_any_pass = False  # if only for inputs
        self._leaves: set[int] = set()  # the ids of those of the last pass
        self._has_update = False
        self._has_rescaled = False  # a loss scaler has ended the step, with or without an update
        self._accumulated: dict[int, Any] = {}  # the weights whose `.grad` a pass has added to, by id
        self._untrained: list[Tensor] | None = None  # those that no optimizer holds, if they are looked at
        self._inner: list[tuple[Sequence[Any], Pairs]] = []  # the last pass, if it was not for weights

    @property
    def team(self) -> Workers | None:
        return self.sources.team

    def run_pass(self, engine: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Run one backward pass, and measure its loss and gradients."""
        roots, inputs, accumulates = args[0], args[4], kwargs["accumulate_grad"]
        if self._is_in_pass or not all(isinstance(item, torch.Tensor) for item in (*roots, *inputs)):
            return engine(*args, **kwargs)
        sources = self.sources.of_pass(roots, inputs)
        wrappers = self.sources.join_team(sources)
        leaves = [source for source in sources if source.is_leaf]
        weights = self._prepare_pass(roots, leaves)
        self._backup.before_pass(weights, accumulates, any(each.gradient_as_bucket_view for each in wrappers))
        self._is_in_pass = True
        try:
            with self.sources.reductions.following(wrappers if accumulates else []):
                results = engine(*args, **kwargs)
        except Exception as error:
            if not self._must_go_on_after(error):
                raise
            if not accumulates:
                return tuple(map(torch.zeros_like, inputs))
            return self.sources.reductions.finish(leaves, engine)
        finally:
            self._is_in_pass = False
        if accumulates:
            self._measure_accumulated(roots, weights)
        else:
            self._measure_results(roots, list(zip(sources, results, strict=True)), weights)
        if self.updates.are_in_pass:
            self.updates.end(self.reader.norms)
            self._read()
            if self.team is None:
                self._abort_if_bad()
        return results

    def is_differentiating(self, optimizer: Any) -> bool:
        """Say whether a pass is running that gives one of the optimizer's weights a gradient."""
        return self._is_in_pass and not self._leaves.isdisjoint(map(id, parameters_of(optimizer)))

    def before_step(self, optimizer: Any) -> None:
        """Stop a bad step before this optimizer's update, or else prepare for that."""
        if self._inventory.note_optimizer(optimizer):
            self._backup.keep(own_state, optimizer, ())
            self._weights.expect_others()
        weights = parameters_of(optimizer)
        self._weights.note_held(weights)
        pairs = [(weight, weight.grad) for weight in weights]
        if self._may_update(pairs, may_skip=internals.may_skip(optimizer)):
            self.updates.begin(optimizer, pairs, partial(tensors_in, optimizer.state), not self._is_in_pass)

    def before_keras_apply(self, optimizer: Any, gradients: Sequence[Tensor], variables: Any) -> None:
        """Do as `before_step` does. A loss scaler only hands the gradients on, to the optimizer that it wraps."""
        variables = keras_optimized(optimizer) if variables is None else variables
        if not isinstance(variables, Sequence) or not isinstance(gradients, Sequence):
            return  # reading an iterator would take it from the optimizer
        weights = [keras_hooks.as_tensor(variable) for variable in variables]
        self._weights.note_held(weights)
        is_scaler = isinstance(optimizer, keras_on_torch().optimizers.LossScaleOptimizer)
        pairs = [pair for pair in zip(weights, gradients, strict=False) if isinstance(pair[1], torch.Tensor)]
        self._may_update(pairs, may_skip=is_scaler)
        if not optimizer.built and pairs:  # so that what it makes can be put back to its first values
            optimizer.build(list(variables))
        if is_scaler:
            self._backup.keep(None, optimizer, _tensors_of(internals.keras_own_variables(optimizer)))
        else:
            self.updates.begin(optimizer, pairs, lambda: _tensors_of(optimizer.variables), is_regular=True)

    def after_update(self) -> None:
        """Look at what an optimizer has written, and end a bad step before the code can save it."""
        if self._is_in_pass:
            return
        self.updates.end(self.reader.norms)
        if self._reading.bad_weight:  # the cause may be a gradient that was spoiled after its pass
            self._recheck_accumulated()
        self._abort_if_bad()

    def before_rescaling(self) -> None:
        self._has_rescaled = True

    def before_scaling(self, scaler: Any, loss: Any) -> None:
        """Save the scaler's state, and note the loss and the factor by which it is about to be scaled."""
        if not isinstance(scaler, torch.amp.GradScaler):
            scale = keras_hooks.as_tensor(scaler.dynamic_scale) if scaler.built else scaler.initial_scale
        elif scaler.is_enabled():
            self._backup.keep(own_state, scaler, tensors_in(vars(scaler)))
            scale = scaler.get_scale() if internals.scale_of(scaler) is None else internals.scale_of(scaler)
        else:
            return
        with internals.unobserved():
            self._scale = scale.clone() if isinstance(scale, torch.Tensor) else scale
        self._note_losses(tensors_in(loss))

    def finish(self, successors: Callable[[Container[int]], list[Tensor]]) -> None:
        """Complete the reading. After a hand-written update, also check the gradients that it used and the weights.

        `successors` gives the tensors that have replaced the weights with these ids.
        """
        reading, norms = self._reading, self.reader.norms
        reading.has_pass |= self._has_any_pass and not self._weights.has_known_ones
        if not self._has_update and not norms and not self._accumulated:
            for roots, pairs in self._inner:
                self._note_losses(roots)
                self.reader.note_gradients(pairs)
        has_ended = self._has_update or self._has_rescaled
        reading.only_accumulates = not has_ended and self._gradients_wait()
        is_by_hand = not (has_ended or reading.only_accumulates) and self._scale is None
        if is_by_hand and self._accumulated:
            self._recheck_accumulated()
        self._read()
        if not self._must_stop():
            trained = [weight for weight, _ in norms.values()] if is_by_hand else self._weights.loose_among(norms)
            self.updates.finish([*trained, *successors(norms)], self._untrained or [])

    def _recheck_accumulated(self) -> None:
        """Measure the gradients again, since a line after the pass, such as a clipping, may have spoiled them."""
        pairs = [(weight, weight.grad) for weight in self._accumulated.values()]
        self.reader.note_gradients(self._weights.counted(pairs, self._scale is not None), is_recheck=True)
        self._read()

    def _gradients_wait(self) -> bool:
        """Say whether the step has left its gradients in `.grad`, and made no update by hand.

        A loose tensor may have been replaced by an updated one, which leaves no mark on it.
        """
        weights = list(self._accumulated.values())
        are_lasting = self._weights.are_held(each for each in weights if not isinstance(each, torch.nn.Parameter))
        are_waiting = any(gradient is not None for _, gradient in self.sources.shards.gradients_of(weights))
        return are_lasting and are_waiting and not any(map(self._backup.has_moved, weights))

    def _prepare_pass(self, roots: Sequence[Tensor], leaves: Sequence[Tensor]) -> list[Tensor]:
        """Tell of a pass if it is for weights, and pick those from its leaves."""
        self._has_any_pass = True
        self._leaves = set(map(id, leaves))
        if self._weights.are_aim_of(roots, leaves):
            self._reading.note_pass()
        if self._untrained is None:
            self._untrained = self._weights.unheld_among(self._backup.exposed_weights(), but=self._leaves)
            if self._backup.precautions.is_thorough:
                self._backup.precautions.note_untrained(self._untrained)
        return self._weights.among(leaves)

    def _must_go_on_after(self, error: Exception) -> bool:
        """Note that a pass has raised, and say whether other workers would hang if this one left now.

        It then stops with them, at the vote before the update.
        """
        if isinstance(self.team, MeshWorkers) and not self.team.have_all_raised(error):
            self.has_raised_alone = True
            return False
        self._reading.backward_error = self._reading.backward_error or error
        self._reading.has_pass = True
        return self.team is not None and not isinstance(self.team, MeshWorkers)

    def _measure_accumulated(self, roots: Sequence[Tensor], weights: Sequence[Tensor]) -> None:
        self._accumulated |= {id(weight): weight for weight in weights}
        self._measure(roots, pairs := self.sources.shards.gradients_of(weights))
        if isinstance(self.team, MeshWorkers) and self._reading.is_sampled:
            self.team.make_whole(self.reader, pairs, models_of(weights, self._inventory), self._scale)

    def _measure_results(self, roots: Sequence[Tensor], pairs: Pairs, weights: Sequence[Tensor]) -> None:
        """Measure what `autograd.grad` returned for weights.

        A gradient for an input, as in a gradient penalty, belongs to the forward pass. It counts only if the step takes
        no other.
        """
        if trained := {id(weight) for weight in weights if self._weights.is_known_weight(weight)}:
            self._measure(roots, [pair for pair in pairs if id(pair[0]) in trained])
        else:
            self._inner = [(roots, pairs)]

    def _measure(self, roots: Sequence[Tensor], pairs: Pairs) -> None:
        """Start measuring a pass for weights. The results wait for the optimizer's hook, if there will be one."""
        self._inner = []
        if self._scale is None:
            self._note_losses(roots)
        self.reader.note_gradients(self._weights.counted(pairs, self._scale is not None), self._scale)
        if self._weights.are_held(weight for weight, _ in pairs):
            return
        self.updates.expect_by_hand(pairs)
        if self.team is None:
            self._read()  # no hook runs before a hand-written update, so decide now
            if self._must_stop():
                self._reading.abort()

    def _note_losses(self, roots: Iterable[Tensor]) -> None:
        for root in roots:
            if root.numel() == 1:
                self.reader.note_loss(root)

    def _may_update(self, pairs: Pairs, may_skip: bool) -> bool:
        """Check the gradients that an optimizer is about to use, and raise `Abort` if the step is bad.

        Returns False if a loss scaler will skip the update.
        """
        self._has_update = True
        self._reading.has_pass |= any(gradient is not None for _, gradient in pairs)
        if self._scale is None and self._backup.precautions.is_routine:
            # What spoils a gradient later shows in the weights.
            self.reader.note_unread(self._weights.counted(pairs, is_scaled=False))
        elif not (may_skip and self._accumulated):
            scale = self._scale if may_skip else None
            self.reader.note_gradients(self._weights.counted(pairs, is_scaled=False), scale, is_recheck=not may_skip)
        if self._is_in_pass:
            return True
        self._reading.note_update()
        if self.team is not None:
            self.sources.reductions.require_finished()
        self._read()
        self._abort_if_bad()
        return not (may_skip and self.reader.bad_gradient)

    def _abort_if_bad(self) -> None:
        """End the step if it has gone bad on any worker. All of them must call it."""
        if self._must_stop() if self.team is None else self.team.anyone(self._must_stop()):
            self._reading.has_pass = True
            self._reading.abort()

    def _read(self) -> None:
        """Wait for what has been measured, and put it into the reading."""
        reading = self._reading
        reader = self.reader
        reader.read()
        reading.loss, reading.bad_loss, reading.bad_gradient = reader.loss, reader.bad_loss, reader.bad_gradient
        is_skipped = self._scale is not None and (reader.bad_gradient or reader.bad_loss) and not reader.bad_recheck
        reading.loss_scale = float(self._scale) if is_skipped else None

    def _must_stop(self) -> bool:
        reading = self._reading
        is_unscaled = reading.bad_gradient and reading.loss_scale is None
        is_spoiled = reading.bad_weight or reading.bad_state
        return reading.backward_error is not None or reading.bad_loss or is_unscaled or is_spoiled


def _tensors_of(variables: Iterable[Any]) -> list[Any]:
    return [keras_hooks.as_tensor(variable) for variable in variables]
