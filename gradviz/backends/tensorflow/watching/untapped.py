"""A trace that was made before the watching began has no taps. It runs as it is, and is read from outside.

Its graph shows whether it takes a pass and where the loss comes out. For the norms, the part of the graph that computes
the gradients runs once more.
"""

from __future__ import annotations

import math
import weakref
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf

from gradviz.backends.tensorflow import internals, state
from gradviz.backends.tensorflow.graphs.interpreter import all_ops, inner_graphs, is_loop
from gradviz.backends.tensorflow.log_types import TfTensor, TfVariable
from gradviz.backends.tensorflow.vocabulary import kind_of
from gradviz.backends.tensorflow.watching.ancestry import (
    ancestors,
    holds_a_pass,
    is_named_as_derivative,
    writes_a_variable,
)
from gradviz.backends.tensorflow.watching.calls import GraphCall
from gradviz.backends.tensorflow.watching.losses import LossExit, loss_exits
from gradviz.backends.tensorflow.watching.tallies import float_tensors
from gradviz.backends.tensorflow.watching.undo import values_of

_RUNS_OF_A_LOOP = 1_000  # a replay goes no further, since nothing has counted them


@dataclass(slots=True)
class UntappedPass:
    """What is known of a graph's pass for weights."""

    exits: list[LossExit]
    most_runs: int  # in one call
    weights_at: list[int] = field(default_factory=list)  # among its inputs: those whose gradients `part` gives
    part: Any = None  # the part of the graph that computes them

    def losses_in(self, result: Any) -> list[TfTensor]:
        """Find the losses in what the call returned. Keras's logs have only their running mean."""
        if isinstance(result, Mapping) and (logged := float_tensors([result.get("loss")])):
            return logged
        tensors = [leaf for leaf in tf.nest.flatten(result, expand_composites=True) if tf.is_tensor(leaf)]
        return [tensors[each.at] for each in self.exits if each.is_result]

    def loss_sums(self, call: GraphCall) -> list[TfVariable]:
        """List the variables that take in a loss. One that is NaN or Inf already can tell nothing, and is left out."""
        sums = (
            copy for each in self.exits if not each.is_result for copy in internals.variables_in(call.inputs[each.at])
        )
        return [variable for variable, value in values_of(sums) if math.isfinite(value)]

    def gradients(self, call: GraphCall) -> list[tuple[TfVariable, TfTensor]]:
        """Compute the gradients that the call is about to take, and leave the variables as they were."""
        if self.part is None:
            return []
        before = values_of(call.written)
        try:
            gradients = self.part.call_flat(*call.inputs)
        except tf.errors.OpError:  # the call itself will tell, if it is more than a lack of memory
            return []
        finally:
            for variable, value in before:
                state.write(variable, value)
        weights = [internals.variables_in(call.inputs[at])[0] for at in self.weights_at]
        return list(zip(weights, gradients, strict=True))


_PASSES: weakref.WeakKeyDictionary[Any, UntappedPass | None] = weakref.WeakKeyDictionary()


def untapped_pass(call: GraphCall) -> UntappedPass | None:
    """Read a graph that has no taps on gradients. None if it takes no pass for weights."""
    if call.function not in _PASSES:
        _PASSES[call.function] = _read(call)
    return _PASSES[call.function]


def _read(call: GraphCall) -> UntappedPass | None:
    """Take a graph for a pass if it has derivatives, and writes a weight or computes something of a weight's shape."""
    graph = call.function.graph
    variables = {at: copies[0] for at, each in enumerate(call.inputs) if (copies := internals.variables_in(each))}
    weights = {at: variable for at, variable in variables.items() if variable.trainable}
    derivatives = [op for op in all_ops(graph) if is_named_as_derivative(op)]
    used = (each for op in derivatives for each in op.outputs if each.dtype.is_floating and each.consumers())
    shapes = {tuple(variable.shape) for variable in weights.values()}
    has_weights_shape = any(each.shape.rank is not None and tuple(each.shape) in shapes for each in used)
    if not derivatives or not (call.weights or has_weights_shape):
        return None
    handles = {graph.inputs[at].op for at in weights}
    is_in_loop = any(is_loop(op) and holds_a_pass(op) for op in all_ops(graph))
    found = UntappedPass(loss_exits(graph, handles), _RUNS_OF_A_LOOP if is_in_loop else 1)
    nearest = {at: _gradient_into(graph.inputs[at], weight.shape, handles) for at, weight in weights.items()}
    gradients = {at: each for at, each in nearest.items() if each is not None}
    ops = set(ancestors([each.op for each in gradients.values()], with_order=True))
    if ops and all(_can_run_twice(op, {graph.inputs[at].op for at in variables}) for op in ops):
        found.weights_at = list(gradients)
        found.part = internals.part_of(call.function, ops, list(gradients.values()), may_use_xla=not call.has_streams)
    return found


def _gradient_into(handle: TfTensor, shape: Any, weights: set[Any]) -> TfTensor | None:
    """Find the result of a backward pass that is nearest to a weight's update.

    None if the update lies in a branch, as under loss scaling, where that would not be the gradient that is applied.
    """
    writes = [op for op in handle.consumers() if kind_of(op.type).may_write]
    own = [op for op in writes if len(inner_graphs(op)) < 2 and sum(each.op in weights for each in op.inputs) == 1]
    todo = deque(each for op in (own if own == writes else []) for each in op.inputs)
    seen: set[Any] = set()
    while todo:
        tensor = todo.popleft()
        if tensor.ref() in seen or not tensor.dtype.is_floating:
            continue
        seen.add(tensor.ref())
        if internals.is_of_a_pass(tensor.op):
            return tensor if tensor.shape[1:].is_compatible_with(shape[1:]) else None  # slices have other rows
        todo += _sources_of(tensor)
    return None


def _sources_of(tensor: TfTensor) -> list[TfTensor]:
    """List what a tensor is computed from, as far as that is clear. A read comes from what was last written."""
    op = tensor.op
    if op.type == "IdentityN":
        return [op.inputs[tensor.value_index]]
    if op.type == "ReadVariableOp":
        return [each for write in op.control_inputs if writes_a_variable(write) for each in write.inputs]
    return list(op.inputs) if len(op.outputs) == 1 else []


def _can_run_twice(op: Any, variables: set[Any]) -> bool:
    """Say whether an op has no effect but on variables. A random op's second kernel has a stream of its own."""
    if any(each.dtype == tf.resource and each.op not in variables for each in op.inputs):
        return False
    inner = [each for graph in inner_graphs(op) for each in all_ops(graph)]
    return all(
        not (kind := kind_of(each.type)).is_stateful
        or kind.has_seed
        or each.type == "Assert"
        or inner_graphs(each)
        or any(tensor.dtype == tf.resource for tensor in each.inputs)
        for each in (op, *inner)
    )
