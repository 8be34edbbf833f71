"""Running one op, or one custom rule, at other inputs, for `verify=True`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradviz.backends.jax import internals
from gradviz.backends.jax.forward.ops import IDENTITY
from gradviz.backends.jax.log_types import JaxStep, op_of
from gradviz.backends.jax.measure import carries_gradient, gradient_like
from gradviz.backends.jax.vocabulary import IMPLICIT, WHILE
from gradviz.record.run import Run
from gradviz.record.verify import Probe, compare_devices, note_no_cpu_kernel, verify
from gradviz.trace.model import Node, Trace
from gradviz.trace.stats import Array

# The primitives read one triangle of a symmetric matrix, and their rules assume that both triangles move together.
_TAKES_SYMMETRIC = frozenset({"cholesky", "eigh", "eigvalsh"})


def verify_ops(steps: Sequence[JaxStep], trace: Trace, run: Run) -> None:
    """Compare each op's derivative with finite differences, and its result on a device with that on the CPU."""

    def probe_of(node: Node) -> Probe | None:
        step = steps[node.index]
        if step.op in IMPLICIT:
            run.note_unchecked(f"The derivative of `{step.op}` was not compared with finite differences.")
            return None
        is_ours = step.call is None or step.call is IDENTITY or step.op == WHILE
        # A derivative's step repeats its op's rule, and the op is probed itself.
        is_skipped = is_ours or step.derivative_of is not None or any(value.is_gone for value in step.inputs)
        return None if is_skipped else _probe(step)

    verify(trace, probe_of)
    _compare_with_cpu(steps, trace)


def _floats(arrays: Sequence[jax.Array]) -> list[Array]:
    return [np.array(array) for array in arrays if carries_gradient(array)]


def _probe(step: JaxStep) -> Probe:
    op = op_of(step)
    inputs = [value.live for value in step.inputs]
    slots = tuple(slot for slot, array in enumerate(inputs[: op.arguments]) if carries_gradient(array))
    is_symmetric = step.op in _TAKES_SYMMETRIC

    def symmetric(array: jax.Array) -> Any:
        return (array + np.conj(np.swapaxes(array, -1, -2))) / 2 if is_symmetric else array

    def forward(arrays: dict[int, Array]) -> list[Array]:
        moved = (gradient_like(symmetric(arrays[s]), array) if s in arrays else array for s, array in enumerate(inputs))
        return _floats(op.run(*moved))

    def backward(weights: list[Array]) -> dict[int, Array | None]:
        # JAX's cotangents of complex values are the conjugates of the gradients that finite differences measure.
        given = (np.conj(w) if w.dtype.kind == "c" else w for w in weights)
        arriving = [
            gradient_like(next(given), value.live) if carries_gradient(value.live) else None for value in step.outputs
        ]
        leaving = op.pull([jnp.asarray(x) if s in slots else x for s, x in enumerate(inputs)], slots, arriving)
        arrays = (None if gradient is None else np.array(jnp.conj(gradient)) for gradient in leaving)
        return {slot: None if array is None else symmetric(array) for slot, array in zip(slots, arrays, strict=True)}

    return Probe({slot: np.array(inputs[slot], inputs[slot].dtype) for slot in slots}, forward, backward)


def _compare_with_cpu(steps: Sequence[JaxStep], trace: Trace) -> None:
    """Name the first op that ran on another device and gives something else on the CPU."""
    cpu = jax.devices("cpu")[0]
    for step in steps:
        if any(value.is_gone for value in (*step.inputs, *step.outputs)):
            continue
        outputs = [value.live for value in step.outputs if carries_gradient(value.live)]
        if step.call is None or step.call.key is None or not outputs or len(outputs[0].devices()) != 1:
            continue
        (device,) = outputs[0].devices()
        if device == cpu:
            continue
        try:
            with jax.default_device(cpu), internals.under_mesh(None):
                on_cpu = _floats(step.call.run(*jax.device_put([value.live for value in step.inputs], cpu)))
        except Exception:  # a kernel for the accelerator alone
            note_no_cpu_kernel(trace, step.op)
            continue
        if found := compare_devices(trace.nodes[step.index], str(device), _floats(outputs), on_cpu):
            trace.disagreements.append(found)
            return
