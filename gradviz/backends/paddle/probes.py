"""`verify=True`: each recorded op as a probe for finite differences."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from gradviz.backends.paddle import internals
from gradviz.backends.paddle.forward.calls import InnerPass
from gradviz.backends.paddle.forward.values import UNSEEN_EDIT
from gradviz.backends.paddle.internals import Tensor
from gradviz.backends.paddle.log_types import LiveStep
from gradviz.backends.paddle.measure import Live, dtype_name, on_host, to_tensor
from gradviz.record.run import Run
from gradviz.record.verify import Probe, verify
from gradviz.trace.model import Node, Trace
from gradviz.trace.roles import Role
from gradviz.trace.stats import Array

# These read one triangle of a symmetric matrix, and their rules assume that both triangles move together.
_TAKES_SYMMETRIC = frozenset({"cholesky", "eigh", "eigvalsh"})


def verify_ops(steps: Sequence[LiveStep], trace: Trace, run: Run) -> None:
    taken = {tensor for node in trace.nodes if node.role is not Role.EXIT for tensor in node.inputs}
    taken.update(root for backward in trace.passes for root in backward.roots)

    def probe_of(node: Node) -> Probe | None:
        step = steps[node.index]
        if step.op in ("register_hook", UNSEEN_EDIT) or any(value.is_gone for value in step.inputs):
            return None
        if step.call is None or step.call.function is None or isinstance(step.call.function, InnerPass):
            run.note_unchecked(f"`{step.op}` cannot be run by itself, so it was not compared with finite differences.")
            return None
        # Many ops also return statistics or caches, for which their rules take no gradient.
        used = [
            at for at, tensor in enumerate(node.outputs) if tensor in taken and trace.tensors[tensor].differentiable
        ]
        if not used:
            return None
        try:  # in float64 where the op can, since rounding then hides nothing
            probe = _probe(step, used, is_wide=True)
            probe.backward(probe.forward(probe.inputs))
        except Exception:
            return _probe(step, used, is_wide=False)
        return probe

    with internals.dynamic_mode():
        verify(trace, probe_of)


def _as_stored(tensor: Tensor) -> Array:
    """Copy the tensor in a dtype of its own width, which tells the comparison how much rounding to expect."""
    array = np.asarray(on_host(tensor))
    return array.astype(np.float16) if dtype_name(tensor) == "bfloat16" else array


def _widened(live: Live) -> Live:
    return replace(live, dtype="complex128" if live.dtype.startswith("complex") else "float64")


def _probe(step: LiveStep, used: list[int], is_wide: bool) -> Probe:
    assert step.call is not None
    call = replace(step.call, precision=None) if is_wide else step.call
    lives: list[Live] = [value.live for value in step.inputs if value.step.rule is not step]
    if is_wide:
        lives = [_widened(live) if live.is_float else live for live in lives]
    real = [slot for slot, live in enumerate(lives) if live.is_float]
    followed = [slot for slot in real if lives[slot].requires_grad] or real

    def run(tensors: list[Tensor]) -> list[Any]:
        if step.op in _TAKES_SYMMETRIC:
            tensors = [(tensors[0] + tensors[0].mT.conj()) / 2, *tensors[1:]]
        outputs = call.run(tensors)
        return [outputs[position] for position in used]

    def forward(arrays: dict[int, Array]) -> list[Array]:
        moved = [replace(live, array=arrays.get(slot, live.array)) for slot, live in enumerate(lives)]
        return [_as_stored(output) for output in run([live.fresh_tensor() for live in moved])]

    def backward(weights: list[Array]) -> dict[int, Array | None]:
        leaves = [live.fresh_tensor() for live in lives]
        for slot in followed:
            leaves[slot].stop_gradient = False
        pairs = [(y, to_tensor(w, dtype_name(y))) for y, w in zip(run(leaves), weights, strict=True)]
        pairs = [pair for pair in pairs if not pair[0].stop_gradient]
        internals.run_backward([y for y, _ in pairs], [seed for _, seed in pairs], False)
        gradients = ((slot, leaves[slot].grad) for slot in followed)
        return {slot: _as_stored(g) if g is not None and g.is_dense() else None for slot, g in gradients}

    return Probe({slot: _as_stored(lives[slot].fresh_tensor()) for slot in followed}, forward, backward)
