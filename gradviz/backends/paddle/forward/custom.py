"""PyLayers, and `recompute`, which is one."""

from __future__ import annotations

from functools import partial
from typing import Any

import paddle

from gradviz.backends.paddle import internals
from gradviz.backends.paddle.forward.boundaries import Boundary
from gradviz.backends.paddle.forward.calls import Call, Slot, swapped, tensors_in
from gradviz.backends.paddle.forward.capture import Capture
from gradviz.backends.paddle.internals import Tensor
from gradviz.backends.paddle.log_types import LiveStep
from gradviz.record.cpython.patches import Patches
from gradviz.trace.roles import LEAVES, Role

_RECOMPUTE_SETTINGS = 4  # between its function and that function's arguments


class CustomRules:
    def __init__(self, capture: Capture) -> None:
        self._capture = capture
        self._values = capture.values
        self._running: set[int] = set()  # the ids of contexts

    def install(self, patches: Patches) -> None:
        # `apply` is C++, and is often bound to a name before the check. It looks `forward` up at each call.
        patches.replace(type(paddle.autograd.PyLayer), "__getattribute__", patches.guard(_plain_look_up, self._look_up))

    def _look_up(self, original: Any, layer: Any, name: str) -> Any:
        found = original(layer, name)
        if name == "forward":
            return partial(self._forward, layer, found)
        is_recompute = name == "apply" and layer.__name__ == "RecomputeFunction"
        return partial(self._recompute, found) if is_recompute and layer.__module__.startswith("paddle.") else found

    def _recompute(self, apply: Any, function: Any, *args: Any, **kwargs: Any) -> Any:
        """Run the function once, with the gradients that Paddle would get by running it twice."""
        boundaries = self._capture.boundaries
        stack = self._capture.here()
        if stack is None:
            return apply(function, *args, **kwargs)
        run = partial(function, *args[_RECOMPUTE_SETTINGS:], **kwargs)
        if boundaries.current is not None or not all(tensor.stop_gradient for tensor in tensors_in(run.args)):
            with self._capture.recomputed.inside():
                return run()
        with paddle.no_grad(), boundaries.inside(Boundary("recompute", stack, self._capture.log.scope)):
            return run()

    def _forward(self, layer: Any, forward: Any, context: Any, /, *args: Any, **kwargs: Any) -> Any:
        capture, values, log = self._capture, self._values, self._capture.log
        stack = capture.here()
        if stack is None or id(context) in self._running:
            return forward(context, *args, **kwargs)
        boundary = capture.boundaries.around_rule
        tensors: list[Tensor] = []

        def slot(tensor: Tensor) -> Slot:
            tensors.append(tensor)
            return Slot(len(tensors) - 1)

        with capture.busy():
            call = Call(layer.apply, swapped(list(args), slot), swapped(kwargs, slot))
            call.precision = internals.mixed_precision()
            call.streams = paddle.get_rng_state()
            call.written = tuple(range(len(tensors)))  # `forward` may edit any of them
            inputs = [values.of(tensor, stack, boundary is None) for tensor in tensors]
        start = len(log.steps)
        self._running.add(id(context))
        try:
            with capture.boundaries.inside(None):
                result = forward(context, *args, **kwargs)
                capture.settle()
        finally:
            self._running.discard(id(context))
        outputs = tensors_in(result)
        # What the forward computed becomes a last input, so that a NaN or a closed-over weight can be traced.
        inner = [v for tensor in outputs if (v := values.known(tensor)) is not None and v.step.position >= start]
        step = values.add(layer.__name__, Role.CUSTOM, inputs + inner, stack)
        step.call = call
        step.label = "PyLayer"
        for inside in (*(each for each in log.steps[start:-1] if each.role not in LEAVES), *(v.step for v in inner)):
            inside.rule = inside.rule or step
        capture.unsettled = partial(self._note_outputs, step, outputs, boundary)
        return result

    def _note_outputs(self, step: LiveStep, outputs: list[Tensor], boundary: Boundary | None) -> None:
        """Log a PyLayer's outputs, which get their place in the graph only after `forward` has returned."""
        for tensor in outputs:
            self._values.produce(step, tensor)
        self._capture.observer.attach(step, (), outputs)
        self._capture.note_hidden(step, boundary)


def _plain_look_up(layer: type, name: str) -> Any:
    return type.__getattribute__(layer, name)
