"""TensorFlow's share of `verify`: running one op, or one custom rule, at other inputs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from gradviz.backends.tensorflow import devices, internals, state
from gradviz.backends.tensorflow.forward.capture import Capture
from gradviz.backends.tensorflow.forward.hooks import Hooks
from gradviz.backends.tensorflow.holds import FILLERS, with_tensors
from gradviz.backends.tensorflow.log_types import (
    Attrs,
    Call,
    TfStep,
    TfTensor,
    attrs_by_name,
    flat_attrs,
)
from gradviz.backends.tensorflow.measure import array_of
from gradviz.backends.tensorflow.vocabulary import kind_of
from gradviz.record.keeping.recall import Gone
from gradviz.record.run import Run
from gradviz.record.verify import Probe, compare_devices, note_no_cpu_kernel, verify
from gradviz.trace.model import Comparison, Disagreement, Node, Trace
from gradviz.trace.roles import Role
from gradviz.trace.stats import Array

_WIDER = {tf.float16: tf.float64, tf.bfloat16: tf.float64, tf.float32: tf.float64, tf.complex64: tf.complex128}
_WIDER_CODES = {narrow.as_datatype_enum: wide.as_datatype_enum for narrow, wide in _WIDER.items()}
# Its rule assumes that both triangles of the matrix move together, though it reads only one.
_TAKES_SYMMETRIC = frozenset({"Cholesky"})


def verify_ops(hooks: Hooks, steps: Sequence[TfStep], trace: Trace, run: Run) -> None:
    """Compare each op with finite differences and with the CPU, and report random ops that are recomputed."""

    def probe_of(node: Node) -> Probe | None:
        step = steps[node.index]
        if step.call is None or step.op in FILLERS or (kind_of(step.op).is_stateful and step.role is not Role.CUSTOM):
            return None
        call = with_tensors(step.call)
        if call.backward is None:
            return _op_probe(call)
        if step.role is Role.CUSTOM and call.forward is None:
            run.note_unchecked(
                f"The rule of `{step.op}` belongs to a graph, and was not compared with finite differences."
            )
        return _rule_probe(hooks.capture, step, call)

    verify(trace, probe_of)
    _compare_with_cpu(steps, trace)
    for step in hooks.capture.redrawn:
        evidence = (
            "recompute_grad runs it again for the backward pass, with new draws: the gradient is another function's."
        )
        advice = "Move the random op out of the recomputed function, or give it a stateless seed as an argument."
        trace.disagreements.append(
            Disagreement(Comparison.FINITE_DIFFERENCES, evidence, (step.index,), step.stack, advice=advice)
        )


def _is_inexact(tensor: TfTensor) -> bool:
    return tensor is not None and bool(tensor.dtype.is_floating or tensor.dtype.is_complex)


def _arrays(tensors: Sequence[TfTensor]) -> list[Array]:
    return [np.array(array_of(tensor)) for tensor in tensors if _is_inexact(tensor)]


def _probe(
    inputs: list[TfTensor],
    outputs: list[TfTensor],
    run: Callable[[list[Any]], list[Any]],
    rule: Callable[[list[Any]], Any],
) -> Probe:
    def forward(arrays: dict[int, Array]) -> list[Array]:
        return _arrays(run([tf.constant(arrays[slot]) if slot in arrays else t for slot, t in enumerate(inputs)]))

    def backward(weights: list[Array]) -> dict[int, Array | None]:
        given = iter(weights)
        leaving = rule([tf.constant(next(given)) if _is_inexact(t) else tf.zeros_like(t) for t in outputs])
        listed = leaving if isinstance(leaving, list | tuple) else [leaving]
        return {
            slot: None if g is None else np.array(array_of(tf.convert_to_tensor(g))) for slot, g in enumerate(listed)
        }

    return Probe({slot: np.array(array_of(t)) for slot, t in enumerate(inputs) if _is_inexact(t)}, forward, backward)


def _op_probe(call: Call) -> Probe:
    """Probe a built-in op, in float64 where it has such a kernel, since rounding then hides nothing."""
    types = {attr.name for attr in internals.op_definition(call.op).attr if attr.type == "type"}
    named = attrs_by_name(call.attrs)
    wide = {
        name: _WIDER_CODES.get(int(_code(value)), value) if name in types else value for name, value in named.items()
    }
    try:
        inputs = [tf.cast(t, _WIDER[t.dtype]) if t.dtype in _WIDER else t for t in call.inputs]
        probe = _registered_probe(call, inputs, flat_attrs(wide))
        probe.backward(probe.forward(probe.inputs))
    except Exception:
        return _registered_probe(call, call.inputs, call.attrs)
    return probe


def _code(dtype: Any) -> Any:
    return getattr(dtype, "as_datatype_enum", dtype)


def _registered_probe(call: Call, inputs: list[TfTensor], attrs: Attrs) -> Probe:
    def run(tensors: list[TfTensor]) -> list[Any]:
        if call.op in _TAKES_SYMMETRIC:
            tensors = [(tensors[0] + tf.linalg.adjoint(tensors[0])) / 2]
        return internals.run_op(call.op, len(call.outputs), tensors, attrs)

    def rule(arriving: list[TfTensor]) -> Any:
        return internals.run_gradient_rule(call.op, attrs, inputs, outputs, arriving)

    outputs = run(inputs)
    return _probe(inputs, outputs, run, rule)


def _rule_probe(capture: Capture, step: TfStep, call: Call) -> Probe | None:
    """Probe a custom rule, with the random draws that it had. None if its function cannot be called again."""
    forward, backward = call.forward, call.backward
    if forward is None or backward is None:
        return None
    inner = [other for other in capture.log.steps[: step.position] if other.rule is step]
    random = [other for other in inner if other.role is Role.RANDOM]
    capture.keeper.recall.bring_back(value for other in random for value in other.outputs)
    draws = [[value.live for value in other.outputs] for other in random]
    # The function reads its variables itself, so those are moved in place. They are restored with all others.
    reads = {
        slot: value.step.inputs[0].holder
        for slot, value in enumerate(step.inputs[: len(call.inputs)])
        if value.step.role is Role.READ
    }

    def run(tensors: list[TfTensor]) -> list[Any]:
        capture.draws.in_order = list(draws)
        for slot, holder in reads.items():
            if holder is not None:
                capture.variables.before_write(holder.live)
                state.write(holder.live, tensors[slot])
        try:
            return forward(tensors)
        finally:
            capture.draws.in_order = []

    def rule(arriving: list[TfTensor]) -> Any:
        run(call.inputs)
        return backward(*arriving)

    return _probe(call.inputs, call.outputs, run, rule)


def _compare_with_cpu(steps: Sequence[TfStep], trace: Trace) -> None:
    """Name the first op that ran on another device and gives something else on the CPU."""
    for step in steps:
        call = step.call
        if call is None or call.backward is not None or not call.outputs or kind_of(step.op).is_stateful:
            continue
        device = step.outputs[0].live.device
        if device.endswith(devices.HOST) or step.role is Role.RANDOM:
            continue
        try:
            call = with_tensors(call)
            with tf.device(devices.HOST):
                on_cpu = internals.run_op(call.op, len(call.outputs), call.inputs, call.attrs)
        except Gone:  # a lean run compares the ops that were brought back to be verified
            continue
        except tf.errors.OpError:
            note_no_cpu_kernel(trace, step.op)
            continue
        name = device.rpartition("device:")[2]
        if found := compare_devices(trace.nodes[step.index], name, _arrays(call.outputs), _arrays(on_cpu)):
            trace.disagreements.append(found)
            return
