"""The guard around each training step. It stops a bad one right after its backward pass, before any update."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import paddle

from gradviz.backends.paddle import internals
from gradviz.backends.paddle.forward.updates import methods_named, stateful_methods
from gradviz.backends.paddle.internals import Tensor
from gradviz.backends.paddle.watching.inventory import Inventory
from gradviz.backends.paddle.watching.readings import flaws_among, note_norms, squares_of, watch_matrices
from gradviz.backends.paddle.watching.undo import Backup
from gradviz.backends.paddle.watching.updates import Updates
from gradviz.record.cpython.patches import Patches
from gradviz.record.readings import Reading, StepCall
from gradviz.record.source.files import nearest_user_frame


class PaddleGuard:
    """Wraps Paddle's passes, optimizers and scalers for the length of each step. Each hook gets the original first."""

    def __init__(self, wrt: object, names: Callable[[], Mapping[str, object]]) -> None:
        self._inventory = Inventory(wrt, names)
        self._backup = Backup(self._inventory)
        self._reading = Reading(False)
        self._updates = Updates(self._reading, self._backup)
        self._methods: list[tuple[type, str, Any]] = []
        self._sites: set[object] = set()  # the lines whose passes have been seen
        self._cleared: set[int] = set()  # the ids of parameters whose gradients are zeros or None
        self._is_stale = True  # the last step had no pass, so it may have made a model
        self._unscaled: dict[int, Any] = {}  # losses, by the id of what a scaler made of them
        self._updated: set[int] = set()  # the ids of the leaves that a sampled step updated
        self._reached: set[int] = set()  # and of those that it reached
        self._norms: dict[int, float | None] = {}  # by the parameter's id, since a later pass may change the names

    @contextmanager
    def around(self, call: StepCall, reading: Reading) -> Iterator[None]:
        if not paddle.in_dynamic_mode():
            yield
            return
        self._reading = reading
        self._updates = Updates(reading, self._backup)
        self._updated, self._reached = set(), set()
        self._norms = {}
        if self._is_stale:
            self._sites.clear()
            self._inventory.expect_new_models()
        if self._is_stale or reading.is_sampled:
            self._look_around()
        self._backup.begin(reading)
        with Patches() as patches:
            patches.callback(self._finish)
            for owner, name, hook in self._methods:
                patches.wrap(owner, name, hook)
            if reading.is_sampled:
                watch_matrices(patches, reading, lambda: self._inventory.parameters)
            yield

    def undo(self, call: StepCall) -> None:
        self._backup.undo(self._reading)
        self._cleared.clear()

    def accept(self) -> None:
        self._backup.settle()
        self._unscaled.clear()

    def team(self) -> None:
        """Each process is watched by itself."""

    def _look_around(self) -> None:
        """Find the objects in sight, and the methods to hook, since the code may have defined new subclasses."""
        self._inventory.look_around()
        optimizer = paddle.optimizer.Optimizer
        self._methods = [
            (*internals.place_of(internals.BACKWARD), self._backward),
            (*internals.place_of(internals.PARTIAL_BACKWARD), self._grad),
            (paddle.amp.AmpScaler, "scale", self._scale),
            *((*method, self._step) for method in methods_named(optimizer, "step", "minimize")),
            *((*method, self._clear) for method in methods_named(optimizer, "clear_grad")),
            *((*method, self._save_then_call) for method in stateful_methods()),
            *((*method, self._rescale) for method in methods_named(paddle.amp.AmpScaler, "step", "minimize")),
        ]

    def _save_then_call(self, original: Any, owner: Any, *args: Any, **kwargs: Any) -> Any:
        self._backup.keep_attributes(owner)
        return original(owner, *args, **kwargs)

    def _scale(self, original: Any, scaler: Any, *args: Any, **kwargs: Any) -> Any:
        """Note the loss that a scaler is given, since an overflow of the scaled one is no fault."""
        scaled = self._save_then_call(original, scaler, *args, **kwargs)
        self._unscaled[id(scaled)] = next(iter((*args, *kwargs.values())))
        self._reading.loss_scale = internals.loss_scale(scaler)
        return scaled

    def _rescale(self, original: Any, scaler: Any, *args: Any, **kwargs: Any) -> Any:
        self._updates.note_rescaling()
        return original(scaler, *args, **kwargs)

    def _step(self, original: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        """Run an optimizer's update, and end the training step if that has spoiled anything."""
        if not paddle.in_dynamic_mode():
            return original(optimizer, *args, **kwargs)
        reading = self._reading
        # No graph has shown these: their passes start at the same line as another network's.
        if (unjudged := self._inventory.note_optimizer(optimizer)) and reading.has_pass:
            self._inventory.expect_new_models()
            for parameter in unjudged:
                self._backup.keep_gradient(parameter, is_cleared=True)
            self._judge((), [(parameter, parameter.grad) for parameter in unjudged if not parameter.stop_gradient])
        if reading.is_sampled:
            self._updated.update(map(id, internals.optimizer_parameters(optimizer)))
        reading.note_update()
        weights = self._updates.begin(optimizer)
        result = original(optimizer, *args, **kwargs)
        self._updates.end(optimizer, weights)
        if reading.bad_weight or reading.bad_state:
            reading.has_pass = True
            reading.abort()
        return result

    def _clear(self, original: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        self._cleared.update(map(id, internals.optimizer_parameters(optimizer)))
        return original(optimizer, *args, **kwargs)

    def _backward(self, original: Any, roots: Sequence[Tensor], *args: Any) -> None:
        """Run a pass that adds to `.grad`, and judge it."""
        if internals.is_in_backward():  # `recompute` takes a pass of its own
            original(roots, *args)
            return
        self._begin(roots)
        self._reading.note_pass()
        parameters = [parameter for parameter in self._inventory.parameters.values() if not parameter.stop_gradient]
        for parameter in parameters:
            self._backup.keep_gradient(parameter, id(parameter) in self._cleared)
        self._cleared.clear()
        self._run(partial(original, roots, *args))
        self._judge(roots, pairs := [(parameter, parameter.grad) for parameter in parameters])
        self._updates.after_pass(pairs, accumulates=True, held=self._inventory.held)

    def _grad(self, original: Any, roots: Any, inputs: Any, seeds: Any, keeps: bool, creates: bool, *args: Any) -> Any:
        """Run a pass of `paddle.grad`, and judge its results."""
        self._begin(roots)
        if any(map(self._inventory.is_weight, inputs)):
            self._reading.note_pass()
        results = self._run(partial(original, roots, inputs, seeds, keeps, creates, *args))
        if not creates:  # else it is part of a later loss, and matters only if it reaches that
            self._judge(roots, pairs := list(zip(inputs, results, strict=True)))
            weights = [pair for pair in pairs if self._inventory.is_weight(pair[0])]
            self._updates.after_pass(weights, accumulates=False, held=self._inventory.held)
        return results

    def _begin(self, roots: Sequence[Tensor]) -> None:
        """Find the weights of a pass, unless its line has shown them before."""
        inventory = self._inventory
        frame = nearest_user_frame(sys._getframe())
        site = frame and (frame.f_code, frame.f_lineno)
        if self._reading.is_sampled or site not in self._sites or inventory.awaits_pass():
            self._sites.add(site)
            ends = set(internals.ends_of_graph(roots))
            if inventory.discover(ends):
                self._backup.keep_new()
            self._reached |= inventory.note_graph(ends)
        self._backup.before_pass()

    def _run(self, differentiate: Callable[[], Any]) -> Any:
        try:
            return differentiate()
        except Exception as error:
            self._reading.backward_error, self._reading.has_pass = error, True
            raise

    def _judge(self, roots: Sequence[Tensor], pairs: Sequence[tuple[Any, Any]]) -> None:
        """Note whether the losses and the gradients in `pairs` are finite, and end the training step if not."""
        reading = self._reading
        losses: list[Any] = [self._unscaled.get(id(root), root) for root in roots]
        gradients = [gradient for _, gradient in pairs]
        squares = squares_of([*losses, *gradients])
        of_losses, of_gradients = squares[: len(losses)], squares[len(losses) :]
        reading.bad_loss |= bool(flaws_among(losses, of_losses))
        reading.bad_gradient |= bool(flaws_among(gradients, of_gradients))
        if losses and losses[-1].size == 1 and not losses[-1].is_complex():
            reading.loss = float(losses[-1].item())
        self._updates.note_squares(gradients, of_gradients)
        if reading.is_sampled or reading.bad_loss or reading.bad_gradient:
            note_norms(self._norms, pairs, reading.loss_scale or 1.0)
        if reading.bad_loss or (reading.bad_gradient and reading.loss_scale is None):
            reading.has_pass = True
            reading.abort()

    def _finish(self) -> None:
        """Complete the reading."""
        reading = self._reading
        is_bad = reading.bad_loss or reading.bad_gradient or reading.bad_weight or reading.backward_error is not None
        if paddle.in_dynamic_mode():
            if reading.has_pass and not is_bad:
                self._updates.finish()
            self._backup.end(reading.has_pass)
        self._is_stale = not reading.has_pass
        self._describe()

    def _describe(self) -> None:
        """Put the norms, the changes and the layers' types into the reading, by name.

        A network that waits for its turn is left out, so it is not taken for idle.
        """
        if not self._norms:
            return
        waiting: set[int] = set()
        if self._reading.is_sampled:  # zeros outside the graph are what `clear_grad` has left of an earlier turn
            zeros = {key for key, norm in self._norms.items() if norm == 0}
            waiting = self._inventory.waiting(self._updated | self._reached) | (zeros - self._reached)
        norms = {key: norm for key, norm in self._norms.items() if norm or key not in waiting}
        self._reading.norms = {name: norms[id(p)] for name, p in self._inventory.parameters.items() if id(p) in norms}
        changes = self._updates.changes()
        self._reading.changes = {
            name: changes[id(p)] for name, p in self._inventory.parameters.items() if id(p) in changes
        }
        self._reading.layer_types = self._inventory.layer_types()
