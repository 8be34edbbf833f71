"""to_static: compiled functions run op by op while they are recorded, and afterwards once more as written."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass, replace
from io import StringIO
from typing import Any

import paddle

from gradviz.backends.compare import Outcome, judge
from gradviz.backends.failures import describe
from gradviz.backends.log import Holder, Step
from gradviz.backends.paddle import internals
from gradviz.backends.paddle.backward import is_followed
from gradviz.backends.paddle.calls import swapped, tensors_in
from gradviz.backends.paddle.capture import Capture
from gradviz.backends.paddle.elements import FRAMEWORK, dtype_name, measure, on_host, to_tensor
from gradviz.backends.paddle.errors import brief
from gradviz.backends.paddle.layers import is_layer
from gradviz.backends.paddle.state import put_gradient
from gradviz.backends.passes import projection
from gradviz.backends.patches import Patches
from gradviz.trace.model import Disagreement, Trace
from gradviz.trace.roles import Role
from gradviz.trace.source import Stack

_PLACE_IN_MESSAGE = re.compile(r'File "(.+?)", line (\d+), in (\S+)')
_DRAWS = ("gaussian", "uniform", "rand", "truncated_gaussian")


@dataclass(slots=True, eq=False)
class CompiledCall:
    """The first call of a compiled function."""

    name: str
    function: Callable[..., Any]  # as written
    compiled: Callable[..., Any]
    arguments: Any
    stack: Stack
    modes: list[tuple[Any, bool]]  # of the layer that it runs, and those inside: whether each was training
    precision: Any
    steps: Sequence[Step] = ()


class CompiledCalls:
    def __init__(self, capture: Capture) -> None:
        self._capture = capture
        self.calls: dict[int, CompiledCall] = {}
        self._depth = 0

    def install(self, patches: Patches) -> None:
        patches.wrap(*internals.place_of(internals.CALL_STATIC_FUNCTION), self._call)

    def compare(self, trace: Trace) -> None:
        run = self._capture.run
        for call in self.calls.values():
            if not run.options.compiled:
                run.note_unchecked(
                    f"{call.name} was run op by op only: with compiled=False its compiled form is not checked."
                )
                continue
            run.options.progress(f"Compiling {call.name}…")
            with internals.dynamic_mode():
                found = self._disagreement(call, trace)
            trace.disagreements += [found] if found else []

    def _call(self, original: Any, compiled: Any, /, *args: Any, **kwargs: Any) -> Any:
        capture, stack = self._capture, self._capture.here()
        if stack is None:
            return original(compiled, *args, **kwargs)
        function, layer, call = compiled.dygraph_function, compiled.class_instance, None
        is_compared = paddle.is_grad_enabled() and internals.is_compiling_on(compiled) and not self._depth
        if is_compared and id(compiled) not in self.calls:
            modes = [(inner, inner.training) for inner in layer.sublayers(include_self=True)] if is_layer(layer) else []
            name = type(layer).__name__ if modes else getattr(function, "__name__", "function")
            with capture.busy():
                arguments = swapped((args, kwargs), _copy)
            call = CompiledCall(f"`{name}`", function, compiled, arguments, stack, modes, internals.mixed_precision())
            self.calls[id(compiled)] = call
        start = len(capture.log.steps)
        self._depth += 1
        try:
            return function(*args, **kwargs)
        finally:
            self._depth -= 1
            if call is not None:
                call.steps = capture.log.steps[start:]

    def _disagreement(self, call: CompiledCall, trace: Trace) -> Disagreement | None:
        journal = self._capture.run.journal
        holders = [h for h in self._capture.log.holders if h.weight is not None and h.live.is_leaf]
        opened, _ = self._outcome(call, call.function, holders)
        if journal is not None:
            journal.about_to_run(FRAMEWORK, f"{call.name.strip('`')} (compiled)", call.stack, False)
        compiled, text = self._outcome(call, call.compiled, holders)
        if journal is not None:
            journal.returned()
        nodes = tuple(step.index for step in call.steps if step.index >= 0)
        is_random = any(step.role is Role.RANDOM or step.op.startswith(_DRAWS) for step in call.steps)
        is_half = any(value.live.dtype.endswith("float16") for step in call.steps for value in step.outputs)
        found = judge(f"{call.name}, under to_static,", opened, compiled, nodes, call.stack, not is_random, is_half)
        if found is None:
            return None
        # The gradients here are those of a projection of the outputs, so only their state says anything of the loss's.
        found = replace(found, gradients={n: s for n, s in found.gradients.items() if s is None or not s.is_finite})
        return found if compiled.exception is None else self._located(found, text, call.steps)

    def _outcome(self, call: CompiledCall, function: Any, holders: list[Holder]) -> tuple[Outcome, str]:
        """Both ways start from the state before the run, and are differentiated along the same direction."""
        self._capture.state.restore()
        self._capture.run.randomness.restore()
        now = [(layer, layer.training) for layer, _ in call.modes]
        args, kwargs = swapped(call.arguments, _copy)
        try:
            for layer, is_training in call.modes:
                layer.training = is_training
            for holder in holders:
                self._capture.state.keep_tensor(holder.live)
                put_gradient(holder.live, None)
            with redirect_stdout(StringIO()), internals.under_precision(call.precision):
                outputs = tensors_in(function(*args, **kwargs))
            arrays = [array for output in outputs if (array := on_host(output)) is not None]
            roots = list({id(output): output for output in outputs if is_followed(output)}.values())
            if roots and not any(holder.live.grad is not None for holder in holders):
                seeds = [to_tensor(projection(tuple(root.shape)), dtype_name(root), root.place) for root in roots]
                internals.run_backward(roots, seeds, False)
        except Exception as error:
            return Outcome(describe(brief(error))), str(error)
        finally:
            for layer, is_training in now:
                layer.training = is_training
        gradients = {holder.weight.name: measure(holder.live.grad) for holder in holders if holder.weight is not None}
        numbers = [array.astype(complex if array.dtype.kind == "c" else float) for array in arrays]
        return Outcome(None, numbers, gradients), ""

    def _located(self, found: Disagreement, text: str, steps: Sequence[Step]) -> Disagreement:
        """The exception's text holds the user's line at which tracing stopped."""
        places = [(file, int(line), function) for file, line, function in _PLACE_IN_MESSAGE.findall(text)]
        stack = self._capture.run.stacks.of_lines(places)
        if stack.source is None:
            return found
        there = [step for step in steps if step.stack.source and step.stack.source.line == stack.source.line]
        exits = tuple(step.index for step in there if step.role is Role.EXIT and step.index >= 0)
        return replace(found, nodes=exits[:1], stack=stack)


def _copy(tensor: Any) -> Any:
    if internals.is_parameter(tensor):
        return tensor
    twin = tensor.detach().clone()
    twin.stop_gradient = tensor.stop_gradient
    return twin
