"""torch.compile: compiled functions run op by op while they are recorded, and afterwards once more as written."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass, replace
from io import StringIO
from typing import Any

import numpy as np
import torch

from gradviz.backends.compare import Outcome, judge
from gradviz.backends.failures import describe
from gradviz.backends.log import Holder, Step
from gradviz.backends.passes import projection
from gradviz.backends.patches import Patches
from gradviz.backends.torch import internals
from gradviz.backends.torch.backward import FRAMEWORK
from gradviz.backends.torch.calls import autocast_for, map_tensors, tensors_in
from gradviz.backends.torch.capture import Capture
from gradviz.backends.torch.measure import Meter, on_host
from gradviz.trace.model import Disagreement, Trace
from gradviz.trace.roles import Role
from gradviz.trace.source import Stack


@dataclass(slots=True, eq=False)
class CompiledCall:
    """The first call of a compiled function."""

    name: str
    function: Callable[..., Any]  # as written
    compiled: Callable[..., Any]
    arguments: Any
    stack: Stack
    start: int  # the log's length
    modes: list[tuple[Any, bool]]  # of the module that it runs, and those inside: whether each was training
    autocast: tuple[str, Any] | None


class CompiledCalls:
    def __init__(self, capture: Capture) -> None:
        self._capture = capture
        self.calls: dict[int, CompiledCall] = {}

    def install(self, patches: Patches) -> None:
        module = internals.dynamo_frames()
        if module is None:
            self._capture.run.note_unchecked("This PyTorch compiles in a way that gradviz cannot switch off.")
            return
        patches.enter_context(internals.compilation_off())
        patches.wrap(module, internals.CHOOSE_COMPILER, self._enter)

    def compare(self, trace: Trace) -> None:
        run = self._capture.run
        for call in self.calls.values():
            if not run.options.compiled:
                run.note_unchecked(
                    f"{call.name} was run op by op only: with compiled=False its compiled form is not checked."
                )
                continue
            run.options.progress(f"Compiling {call.name}…")
            if (found := self._disagreement(call, trace)) is not None:
                trace.disagreements.append(found)

    def _enter(self, original: Any, callback: Any) -> Any:
        capture = self._capture
        if any(internals.HIGHER_ORDER_OPS in frame.file for frame in capture.run.stacks.capture().library_frames):
            capture.run.note_unchecked(
                "A higher-order operator (`while_loop`, `scan`, `map`) ran without the compiler that it relies on: "
                "tensors that its functions close over may lack their gradient here."
            )
        entered = internals.entered_compiled_call(sys._getframe(1)) if torch.is_grad_enabled() else None
        stack = None if entered is None else capture.here()
        if entered is not None and stack is not None and id(entered[1]) not in self.calls:
            context, function, args, kwargs = entered
            module = internals.module_behind(function)
            name = type(module).__name__ if module is not None else getattr(function, "__name__", "function")
            modes = [(inner, inner.training) for inner in module.modules()] if module is not None else []
            with internals.unseen():
                arguments, autocast = map_tensors((args, kwargs), _copy), autocast_for(tensors_in([args, kwargs]))
            compiled = internals.compile_again(context, function)
            start = len(capture.log.steps)
            self.calls[id(function)] = CompiledCall(
                f"`{name}`", function, compiled, arguments, stack, start, modes, autocast
            )
        return original(callback)

    def _disagreement(self, call: CompiledCall, trace: Trace) -> Disagreement | None:
        log, journal = self._capture.log, self._capture.run.journal
        steps = _steps_inside(call, log.steps)
        holders = [h for h in log.holders if h.weight is not None and h.live.requires_grad and h.live.is_leaf]
        opened, _ = self._outcome(call, call.function, holders)
        if journal is not None:
            journal.about_to_run(FRAMEWORK, f"{call.name.strip('`')} (compiled)", call.stack, False)
        compiled, error = self._outcome(call, call.compiled, holders)
        if journal is not None:
            journal.returned()
        nodes = tuple(step.index for step in steps if step.index >= 0)
        is_random = any(step.call is not None and step.call.draw is not None and _draws(step) for step in steps)
        is_random |= any(step.role is Role.CONSTANT and step.op.startswith(("rand", "normal")) for step in steps)
        is_half = any(trace.tensors[t].dtype.endswith("float16") for n in nodes for t in trace.nodes[n].outputs)
        found = judge(f"{call.name}, compiled,", opened, compiled, nodes, call.stack, not is_random, is_half)
        if found is None:
            return None
        # The gradients here are those of a projection of the outputs, so only their state says anything of the loss's.
        found = replace(found, gradients={n: s for n, s in found.gradients.items() if s is None or not s.is_finite})
        return found if error is None else self._located(found, error, steps)

    def _outcome(self, call: CompiledCall, function: Any, holders: list[Holder]) -> tuple[Outcome, Exception | None]:
        """Both ways start from the state before the run, and are differentiated along the same direction."""
        state, meter, outcome = self._capture.state, Meter(), Outcome()
        state.restore()
        self._capture.run.randomness.restore()
        state.memories.expect_unseen_writes()
        now = [(module, module.training) for module, _ in call.modes]
        args, kwargs = map_tensors(call.arguments, _copy)
        try:
            for module, is_training in call.modes:
                module.training = is_training
            for holder in holders:
                state.keep_tensor(holder.live)
                holder.live.grad = None
            device, dtype = call.autocast or ("cpu", None)
            with (
                redirect_stdout(StringIO()),
                torch.enable_grad(),
                torch.autocast(device, dtype, call.autocast is not None),
            ):
                outputs = [t for t in tensors_in(function(*args, **kwargs)) if t.is_floating_point()]
            outcome.outputs = [on_host(output).astype(np.float64) for output in outputs]
            has_own_pass = any(holder.live.grad is not None for holder in holders)
            if not has_own_pass and (roots := [output for output in outputs if output.requires_grad]):
                torch.autograd.backward(roots, [torch.tensor(projection(tuple(r.shape))).to(r) for r in roots])
            gradients = ((holder.weight.name, holder.live.grad) for holder in holders if holder.weight is not None)
            outcome.gradients = {name: None if g is None else meter.measure(g) for name, g in gradients}
            meter.flush()
        except Exception as error:
            outcome.exception = describe(error)
            return outcome, error
        finally:
            for module, is_training in now:
                module.training = is_training
        return outcome, None

    def _located(self, found: Disagreement, error: Exception, steps: Sequence[Step]) -> Disagreement:
        """The compiler's exception knows the line at which tracing stopped."""
        frames = [(frame.filename, frame.lineno, frame.name) for frame in internals.traced_frames(error)]
        stack = self._capture.run.stacks.of_lines(frames)
        if stack.source is None:
            return found
        line = (stack.source.file, stack.source.line)
        there = [s for s in steps if s.stack.source and (s.stack.source.file, s.stack.source.line) == line]
        exits = tuple(step.index for step in there if step.role is Role.EXIT and step.index >= 0)
        return replace(found, nodes=exits[:1], stack=stack)


def _copy(tensor: Any) -> Any:
    if isinstance(tensor, torch.nn.Parameter):
        return tensor
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)


def _draws(step: Step) -> bool:
    """Attention and recurrent layers draw only if they have dropout."""
    options = step.call.kwargs
    if step.role is Role.RANDOM:
        return bool(options.get("training", True) and options.get("p", 1.0))
    return step.role is Role.CUSTOM or any(
        type(x) is float and 0 < x < 1 for x in (*step.call.args, options.get("dropout_p"))
    )


def _steps_inside(call: CompiledCall, steps: Sequence[Step]) -> list[Step]:
    """They follow the call's start, for as long as their stacks go through its frames."""
    depth, inside = len(call.stack.frames) - 1, []
    for step in steps[call.start :]:
        if step.inputs and step.call is not None and step.stack.frames[:depth] != call.stack.frames[:depth]:
            break
        inside.append(step)
    return inside
