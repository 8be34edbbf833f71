"""Custom autograd Functions, and the reentrant checkpoint, which is one."""

from __future__ import annotations

from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor

from gradviz.backends.torch import internals
from gradviz.backends.torch.backward.observer import edges_of
from gradviz.backends.torch.backward.own_graph import PassHooks
from gradviz.backends.torch.errors import classify_forward
from gradviz.backends.torch.forward import function_hook
from gradviz.backends.torch.forward.calls import Call, Slot, autocast_for, tensors_in
from gradviz.backends.torch.forward.capture import Capture
from gradviz.backends.torch.forward.memory import Region
from gradviz.backends.torch.log_types import TorchStep
from gradviz.backends.torch.randomness import Draw
from gradviz.record.cpython.patches import Patches
from gradviz.record.log import Raised
from gradviz.trace.model import FailureKind
from gradviz.trace.roles import LEAVES, Role
from gradviz.trace.source import Stack


class CustomFunctions:
    def __init__(self, capture: Capture, pass_hooks: PassHooks) -> None:
        self._capture = capture
        self._values = capture.values
        self._pass_hooks = pass_hooks

    def install(self, patches: Patches) -> None:
        function_hook.install(patches, self._apply)

    def _apply(self, original: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        stack = None if internals.in_transform() else self._capture.here()
        if stack is None:
            return original(function, *args, **kwargs)
        if function is torch.utils.checkpoint.CheckpointFunction:
            return self._checkpoint(original, function, args, stack)
        return self._rule(original, function, args, kwargs, stack)

    def _checkpoint(self, original: Any, function: Any, args: tuple[Any, ...], stack: Stack) -> Any:
        """Run a reentrant checkpoint.

        Its ops run with autograd off, which is no cut if the pass will run them again.
        """
        capture = self._capture
        region = capture.regions.current
        with internals.unseen():
            has_input = any(isinstance(item, torch.Tensor) and item.requires_grad for item in args)
        if region is None and not has_input:
            region = Region("checkpoint", stack, capture.log.scope)
        checkpoints = self._pass_hooks.checkpoints
        checkpoints.are_used |= region is None
        signs, start = self._values.unseen_calls.signs, len(capture.log.steps)
        with capture.regions.inside(region):
            result = original(function, *args)
        with internals.unseen():
            outputs = [tensor for tensor in tensors_in(result) if tensor.grad_fn is not None]
            if self._values.unseen_calls.signs == signs:
                checkpoints.watch(start, outputs)
            elif outputs:  # its ops cannot be run again, so only its own node shows gradients
                self._values.adopt("checkpoint", outputs, stack)
        return result

    def _rule(self, original: Any, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], stack: Stack) -> Any:
        """Run a custom Function, and record it as one step that owns the steps of its `forward`."""
        capture = self._capture
        values = capture.values
        log = capture.log
        region = capture.regions.current
        tensors = [item for item in (*args, *kwargs.values()) if isinstance(item, torch.Tensor)]
        with internals.unseen():
            inputs = [values.of(tensor, stack, region is None) for tensor in tensors]
            edges = edges_of(enumerate(tensors))
            call = _call_of(function, args, kwargs, tensors)
        start = len(log.steps)
        first_node = internals.next_node_number()
        raised = len(log.raised)
        outer, capture.is_in_rule = capture.is_in_rule, True
        try:
            with capture.regions.inside(None):
                result = original(function, *args, **kwargs)
        except Exception as error:
            if len(log.raised) == raised and classify_forward(error, [])[0] is FailureKind.NO_FORWARD_RULE:
                step = values.add(function.__name__, Role.CUSTOM, inputs, stack)
                log.raised.append(Raised(FailureKind.NO_FORWARD_RULE, error, step))
            raise
        finally:
            capture.is_in_rule = outer
        with internals.unseen():
            outputs = tensors_in(result)
            # What the forward computed becomes a last input, so that a NaN or a closed-over weight can be traced.
            inner = [value for t in outputs if (value := values.known(t)) is not None and value.step.position >= start]
            step = values.add(function.__name__, Role.CUSTOM, inputs + inner, stack)
            step.call = call
            step.label = "autograd.Function"
            _claim(log.steps[start:-1], step, [value.step for value in inner])
            pairs = [(values.produce(step, tensor), tensor) for tensor in outputs]
            if not torch.is_grad_enabled():
                capture.note_tracking(step, region)
            elif edges:
                reached = capture.observer.attach(step, edges, pairs, first_node)
                # Autograd cannot tell two uses of one tensor apart here, so the first slot stands for both.
                call.blocked = tuple(slot for slot in edges.values() if slot not in reached)
        return result


def _call_of(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], tensors: list[Tensor]) -> Call:
    slots = iter(range(len(tensors)))

    def part(item: Any) -> Any:
        return Slot(next(slots)) if isinstance(item, torch.Tensor) else item

    call = Call(function.apply, [part(item) for item in args], {name: part(item) for name, item in kwargs.items()})
    call.scratch = tuple(range(len(tensors)))
    call.autocast = autocast_for(tensors)
    call.draw = Draw(tensors[0].device) if tensors else None
    return call


def _claim(steps: list[TorchStep], rule: TorchStep, last: list[TorchStep]) -> None:
    """Mark the steps of a Function's `forward` as part of its rule, unless an inner Function has them."""
    for step in (*(step for step in steps if step.role not in LEAVES), *last):
        if step.rule is None:
            step.rule = rule
