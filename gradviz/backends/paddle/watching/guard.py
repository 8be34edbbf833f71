"""The guard around each training step. It stops a bad one right after its backward pass, before any update."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import paddle

from gradviz.backends.paddle import internals
from gradviz.backends.paddle.forward.calls import tensors_in
from gradviz.backends.paddle.forward.updates import methods_named, stateful_methods
from gradviz.backends.paddle.internals import Tensor
from gradviz.backends.paddle.state import Restore, State, attributes, gradient_of, put_gradient
from gradviz.backends.paddle.watching.inventory import Inventory
from gradviz.backends.paddle.watching.readings import are_finite, note_norms, watch_matrices
from gradviz.record.cpython.patches import Patches
from gradviz.record.readings import Reading, StepCall
from gradviz.record.source.files import nearest_user_frame

_LOST = "An update earlier in this step could not be undone, since no step before it had taken a gradient after one."


class PaddleGuard:
    def __init__(self, wrt: object, names: Callable[[], Mapping[str, object]]) -> None:
        self._inventory = Inventory(wrt, names)
        self._state = State()
        self._reading = Reading(False)
        self._methods: list[tuple[type, str, Any]] = []
        self._sites: set[object] = set()  # the lines whose passes have been seen
        self._cleared: set[int] = set()  # the ids of parameters whose gradients are zeros or None
        self._is_first = True
        self._needs_weights = False  # whether some step takes a gradient after an update
        self._has_weights = False  # whether this step has copied them
        self._passes = self._updates = 0
        self._unscaled: dict[int, Any] = {}  # losses, by the id of what a scaler made of them
        self._active: set[int] = set()  # the ids of the leaves that a sampled step reached or updated
        self._norms: dict[int, float | None] = {}  # by the parameter's id, since a later pass may change the names

    @contextmanager
    def around(self, call: StepCall, reading: Reading) -> Iterator[None]:
        if not paddle.in_dynamic_mode():
            yield
            return
        self._reading = reading
        self._passes = self._updates = 0
        self._active = set()
        self._norms = {}
        if self._is_first or reading.is_sampled:
            self._look_around()
        self._keep()
        with Patches() as patches:
            patches.callback(self._name_norms)
            for owner, name, hook in self._methods:
                patches.wrap(owner, name, hook)
            if reading.is_sampled:
                watch_matrices(patches, reading, self._inventory.parameters)
            yield
        self._is_first = self._is_first and not reading.has_pass
        self._needs_weights |= self._passes > 1 and not self._inventory.optimizers  # updates by hand are not seen

    def undo(self, call: StepCall) -> None:
        self._state.restore()
        self._cleared.clear()

    def accept(self) -> None:
        self._state.clear()
        self._unscaled.clear()

    def team(self) -> None:
        """Each process is watched by itself."""

    def _look_around(self) -> None:
        self._inventory.look_around()
        optimizer = paddle.optimizer.Optimizer
        self._methods = [
            (*internals.place_of(internals.BACKWARD), self._backward),
            (*internals.place_of(internals.PARTIAL_BACKWARD), self._grad),
            (paddle.amp.AmpScaler, "scale", self._scale),
            *((*method, self._step) for method in methods_named(optimizer, "step", "minimize")),
            *((*method, self._clear) for method in methods_named(optimizer, "clear_grad")),
            *((*method, self._save_then_call) for method in stateful_methods()),
        ]

    def _keep(self) -> None:
        """Save the random streams and buffers. Weights are copied only where an update may come before a pass."""
        inventory = self._inventory
        self._state.keep_streams()
        self._has_weights = self._is_first or self._needs_weights or len(inventory.optimizers) > 1
        for tensor in inventory.buffers:
            self._state.keep(_contents, tensor)
        if self._has_weights:
            for tensor in inventory.leaves():
                self._state.keep(_contents, tensor)

    def _keep_attributes(self, owner: Any) -> None:
        if self._state.keep(attributes, owner):
            for tensor in tensors_in(vars(owner)):
                self._state.keep(_contents, tensor)

    def _save_then_call(self, original: Any, owner: Any, *args: Any, **kwargs: Any) -> Any:
        self._keep_attributes(owner)
        return original(owner, *args, **kwargs)

    def _scale(self, original: Any, scaler: Any, *args: Any, **kwargs: Any) -> Any:
        scaled = self._save_then_call(original, scaler, *args, **kwargs)
        self._unscaled[id(scaled)] = next(iter((*args, *kwargs.values())))
        self._reading.loss_scale = internals.loss_scale(scaler)
        return scaled

    def _step(self, original: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        # No graph has shown these: their passes start at the same line as another network's.
        if (unjudged := self._inventory.note_optimizer(optimizer)) and self._passes:
            for parameter in unjudged:
                self._state.keep(_no_gradient, parameter)
            self._judge((), [(parameter, parameter.grad) for parameter in unjudged if not parameter.stop_gradient])
        if self._reading.is_sampled:
            self._active.update(map(id, internals.optimizer_parameters(optimizer)))
        # A scaler lets a bad step go on, and its skipped update may still set up the optimizer's state.
        if self._has_weights or self._reading.bad_gradient:
            self._keep_attributes(optimizer)
        self._updates += 1
        self._reading.note_update()
        return original(optimizer, *args, **kwargs)

    def _clear(self, original: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        self._cleared.update(map(id, internals.optimizer_parameters(optimizer)))
        return original(optimizer, *args, **kwargs)

    def _backward(self, original: Any, roots: Sequence[Tensor], *args: Any) -> None:
        if internals.is_in_backward():  # `recompute` takes a pass of its own
            original(roots, *args)
            return
        self._begin(roots)
        self._reading.note_pass()
        parameters = [parameter for parameter in self._inventory.parameters.values() if not parameter.stop_gradient]
        for parameter in parameters:
            self._state.keep(_no_gradient if id(parameter) in self._cleared else gradient_of, parameter)
        self._cleared.clear()
        self._run(partial(original, roots, *args))
        self._judge(roots, [(parameter, parameter.grad) for parameter in parameters])

    def _grad(self, original: Any, roots: Any, inputs: Any, seeds: Any, keeps: bool, creates: bool, *args: Any) -> Any:
        self._begin(roots)
        if any(map(self._inventory.is_weight, inputs)):
            self._reading.note_pass()
        results = self._run(partial(original, roots, inputs, seeds, keeps, creates, *args))
        if not creates:  # else it is part of a later loss, and matters only if it reaches that
            self._judge(roots, list(zip(inputs, results, strict=True)))
        return results

    def _begin(self, roots: Sequence[Tensor]) -> None:
        reading = self._reading
        frame = nearest_user_frame(sys._getframe())
        site = frame and (frame.f_code, frame.f_lineno)
        if reading.is_sampled or site not in self._sites:
            self._sites.add(site)
            self._active |= self._inventory.note_graph(roots)
        if self._updates:
            self._needs_weights = True
            reading.lost = "" if self._has_weights else _LOST
        self._passes += 1

    def _run(self, differentiate: Callable[[], Any]) -> Any:
        try:
            return differentiate()
        except Exception as error:
            self._reading.backward_error = error
            raise

    def _judge(self, roots: Sequence[Tensor], pairs: Sequence[tuple[Any, Any]]) -> None:
        """Note whether the losses and the gradients in `pairs` are finite, and end the training step if not."""
        reading = self._reading
        losses = [self._unscaled.get(id(root), root) for root in roots]
        gradients = [gradient for _, gradient in pairs]
        if not are_finite([*losses, *gradients]):
            reading.bad_loss, reading.bad_gradient = not are_finite(losses), not are_finite(gradients)
        if reading.is_sampled or reading.bad_loss or reading.bad_gradient:
            note_norms(self._norms, pairs, reading.loss_scale or 1.0)
        if reading.bad_loss or (reading.bad_gradient and reading.loss_scale is None):
            self._reading.abort()

    def _name_norms(self) -> None:
        """Put the norms into the reading by name.

        A network that waits for its turn is left out, so it is not taken for idle.
        """
        if not self._norms:
            return
        waiting = self._inventory.waiting(self._active) if self._reading.is_sampled else ()
        norms = {key: norm for key, norm in self._norms.items() if norm or key not in waiting}
        self._reading.norms = {name: norms[id(p)] for name, p in self._inventory.parameters.items() if id(p) in norms}


def _contents(tensor: Tensor) -> Restore:
    """Save a tensor's elements in a copy on its device."""
    if not internals.has_elements(tensor):
        return lambda: None
    return partial(tensor.set_value, tensor.detach().clone())


def _no_gradient(parameter: Tensor) -> Restore:
    """Give what clears a gradient again. Zeros need no copy."""
    return parameter.clear_gradient if parameter.grad is not None else partial(put_gradient, parameter, None)
