"""PyTorch's share of `verify`: running one op, or one custom Function, at other inputs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gradviz.backends.torch.forward.calls import Call
from gradviz.backends.torch.invariants import WITHOUT_INVARIANTS, invariants
from gradviz.backends.torch.log_types import InnerPass, TorchStep
from gradviz.backends.torch.measure import carries_gradient, on_host
from gradviz.record.keeping.recall import Recall
from gradviz.record.run import Run
from gradviz.record.verify import Probe, compare_devices, note_no_cpu_kernel, verify
from gradviz.trace.model import Disagreement, Node, Trace
from gradviz.trace.roles import Role
from gradviz.trace.stats import Array

# These read one triangle of a symmetric matrix, and their rules assume that both triangles move together.
_TAKES_SYMMETRIC = frozenset({"cholesky", "cholesky_ex", "eigh", "eigvalsh"})
# A random step would leave their domain: normalised log-probabilities, a triangular factor, a matrix of full rank.
_TAKES_SPECIAL = frozenset({"ctc_loss", "cholesky_solve", "cholesky_inverse", "lstsq"})


def verify_ops(steps: Sequence[TorchStep], trace: Trace, run: Run, recall: Recall) -> None:
    """Compare each op's derivative with finite differences, and its result on a device with that on the CPU."""

    def probe_of(node: Node) -> Probe | None:
        step = steps[node.index]
        call = _runnable_call(step)
        if call is None:
            run.note_unchecked(f"`{step.op}` cannot be run by itself, so it was not compared with finite differences.")
            return None
        if step.op in _TAKES_SPECIAL or call.kwargs.get("hermitian"):
            run.note_unchecked(f"`{step.op}` has a rule only for inputs of a special form, so it was not compared.")
            return None
        if step.op == "register_hook" or _is_altered(call) or _is_gone(step):  # the core notes the last
            return None
        try:  # in float64 where the op can, since rounding then hides nothing
            probe = _probe(step, replace(call, autocast=None), _widened)
            probe.backward(probe.forward(probe.inputs))
        except Exception:
            return _probe(step, call, lambda tensor: tensor)
        return probe

    verify(trace, probe_of)
    _compare_with_cpu(steps, trace, run, recall)


def _runnable_call(step: TorchStep) -> Call | None:
    call = step.call
    return None if call is None or call.function is None or isinstance(call.function, InnerPass) else call


def _is_altered(call: Call) -> bool:
    """Say whether the derivative is meant to differ from the true one, as with `padding_idx` or fake quantisation."""
    options = call.kwargs
    if "fake_quant" in getattr(call.function, "__name__", ""):
        return True
    return options.get("padding_idx") is not None or bool(options.get("scale_grad_by_freq") or options.get("max_norm"))


def _is_real(tensor: Tensor) -> bool:
    return carries_gradient(tensor) and tensor.layout is torch.strided


def _widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.complex128 if tensor.is_complex() else torch.float64) if carries_gradient(tensor) else tensor


def _arrays(tensors: Sequence[Tensor]) -> list[Array]:
    return [np.array(_as_stored(tensor)) for tensor in tensors if _is_real(tensor)]


def _as_stored(tensor: Tensor) -> Array:
    """Give the elements in a dtype as narrow as the tensor's, which tells the comparison what rounding to expect."""
    return on_host(tensor).astype(np.float16) if tensor.dtype in (torch.float16, torch.bfloat16) else on_host(tensor)


def _laid_out_as(tensor: Tensor, elements: Array) -> Tensor:
    """Make a tensor with the other's strides, on which a dropout kernel's mask may depend."""
    return torch.empty_like(tensor).copy_(torch.tensor(elements, device="cpu"))


def _leading_vectors(call: Call, factors: list[Tensor]) -> list[Tensor]:
    """Leave out the singular vectors that only complete a basis. They are arbitrary, and have no derivative."""
    left, values, right = factors
    rank = values.shape[-1]
    return [left[..., :rank], values, right[..., :rank, :] if call.function is torch.linalg.svd else right[..., :rank]]


def _probe(step: TorchStep, call: Call, convert: Callable[[Any], Any]) -> Probe:
    inputs = [convert(value.live.elements()).clone() for value in step.inputs if value.step.rule is not step]
    real = [slot for slot, tensor in enumerate(inputs) if _is_real(tensor)]
    followed = [slot for slot in real if step.inputs[slot].live.requires_grad] or real

    def run(tensors: list[Tensor]) -> list[Tensor]:
        if step.op in _TAKES_SYMMETRIC:
            tensors = [(tensors[0] + tensors[0].mH) / 2, *tensors[1:]]
        outputs = [output for output in call.run(tensors) if _is_real(output)]
        return _leading_vectors(call, outputs) if step.op == "svd" and len(outputs) == 3 else outputs

    def forward(arrays: dict[int, Array]) -> list[Array]:
        with torch.no_grad():
            return _arrays(
                run([_laid_out_as(t, arrays[slot]) if slot in arrays else t for slot, t in enumerate(inputs)])
            )

    def backward(weights: list[Array]) -> dict[int, Array | None]:
        leaves = [t.detach().requires_grad_() if slot in followed else t for slot, t in enumerate(inputs)]
        with torch.enable_grad():
            pairs = [(y, torch.tensor(w).to(y)) for y, w in zip(run(leaves), weights, strict=True) if y.requires_grad]
        outputs, seeds = zip(*pairs, strict=True)
        found = torch.autograd.grad(outputs, [leaves[slot] for slot in followed], seeds, allow_unused=True)
        return {slot: None if g is None else np.array(_as_stored(g)) for slot, g in zip(followed, found, strict=True)}

    return Probe({slot: np.array(_as_stored(inputs[slot])) for slot in followed}, forward, backward)


def _compare_with_cpu(steps: Sequence[TorchStep], trace: Trace, run: Run, recall: Recall) -> None:
    """Name the first op that ran on a device and gives something else on the CPU.

    Of the ops whose tensors were let go, the first at each place in the code is computed again for this.
    """
    calls = {step: call for step in steps if (call := _call_on_device(step)) is not None}
    firsts = {(step.op, step.stack): step for step in reversed(calls)}
    recall.offer(value for step in firsts.values() for value in (*step.inputs, *step.outputs))
    for step, call in calls.items():
        if step.op in WITHOUT_INVARIANTS:
            run.note_unchecked(
                f"`{step.op}` has several right results, so the device's was not compared with the CPU's."
            )
        elif not _is_gone(step):
            if found := _disagreement(step, call, trace):
                trace.disagreements.append(found)
                return
        elif firsts[step.op, step.stack] is step:
            run.note_unchecked("Some ops' operands were let go to save memory, so they were not compared with the CPU.")


def _call_on_device(step: TorchStep) -> Call | None:
    """Give the step's call if it computed on a device what the CPU should compute too."""
    call = _runnable_call(step)
    if call is None or not (step.inputs and step.outputs) or step.role in (Role.CAST, Role.MOVE):
        return None
    is_repeatable = call.draw is None and call.autocast is None
    return call if is_repeatable and _device_of(step).type not in ("cpu", "meta") else None


def _device_of(step: TorchStep) -> Any:
    live = step.outputs[0].live
    return live.device or live.stored().device


def _is_gone(step: TorchStep) -> bool:
    return any(value.is_gone for value in (*step.inputs, *step.outputs))


def _disagreement(step: TorchStep, call: Call, trace: Trace) -> Disagreement | None:
    stream = torch.get_rng_state()
    try:
        inputs = [value.live.stored().cpu() for value in step.inputs]
        on_cpu = call.run(inputs)
    except Exception:
        note_no_cpu_kernel(trace, step.op)
        return None
    if not torch.equal(stream, torch.get_rng_state()):  # it draws, and each device has numbers of its own
        return None
    fixed = partial(invariants, step.op, call.function, partial(on_host, inputs[0]))
    there = _arrays([value.live.stored() for value in step.outputs])
    return compare_devices(trace.nodes[step.index], str(_device_of(step)), fixed(there), fixed(_arrays(on_cpu)))
