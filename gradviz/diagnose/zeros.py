"""What to say about a place where the gradient becomes zero, and when that is harmless."""

from __future__ import annotations

from dataclasses import replace
from itertools import islice

from gradviz.diagnose import words
from gradviz.diagnose.case import Case
from gradviz.diagnose.cuts import Account, smooth_alternative, straight_through
from gradviz.diagnose.flow import Barrier, Block, Flow
from gradviz.diagnose.results import Kind
from gradviz.trace.model import Node, Trace
from gradviz.trace.roles import Role

_PRODUCTS = frozenset({Role.MULTIPLY, Role.LINEAR, Role.DIVIDE, Role.OTHER})
_UNDERFLOWS_BELOW = 1e-30  # where float32 runs out
_HALF_UNDERFLOWS_BELOW = 1e-4
_NEARBY = 20


def is_underflow(flow: Flow, barrier: Barrier) -> bool:
    """The gradient had all but vanished before this op rounded it to zero."""
    arrived = flow.backward.arrived.get(barrier.output)
    return barrier.block is Block.ZERO and arrived is not None and arrived.norm < _UNDERFLOWS_BELOW


def zero_factor(trace: Trace, barrier: Barrier) -> int | None:
    """The other input of a product, if it is all zeros."""
    if barrier.block is not Block.ZERO or barrier.node.role not in _PRODUCTS or barrier.slot == barrier.node.bias:
        return None
    others = (
        tensor for slot, tensor in enumerate(barrier.node.inputs) if slot not in (barrier.slot, barrier.node.bias)
    )
    zeros = (t for t in others if _is_zero(trace, t) and trace.tensors[t].differentiable)
    # A fused normalisation also takes its running mean, which starts at zero and is no factor.
    return next(
        (t for t in zeros if barrier.node.role is not Role.OTHER or trace.producer(t).role is not Role.STATE), None
    )


def origins_of_zero(trace: Trace, tensor: int) -> list[int]:
    """The all-zero tensors that this one was made from, itself first."""
    found, seen = [tensor], {tensor}
    for current in found:
        node = trace.producer(current)
        fresh = [t for t in node.inputs if t not in seen and trace.tensors[t].differentiable and _is_zero(trace, t)]
        if node.role is not Role.SHAPE:
            seen.update(fresh)
            found += fresh
    return found


def _is_zero(trace: Trace, tensor: int) -> bool:
    value = trace.tensors[tensor].value
    return value is not None and value.is_zero


def why_harmless(case: Case, flow: Flow, barrier: Barrier, name: str) -> str | None:
    trace = case.trace
    if (factor := zero_factor(trace, barrier)) is not None:
        for tensor in origins_of_zero(trace, factor):
            gate = trace.tensors[tensor].parameter
            gradient = flow.backward.gradients.get(gate) if gate else None
            arrived = flow.backward.arrived.get(factor)
            if gradient and not gradient.is_zero and arrived and not arrived.is_zero:
                return f"`{gate}` starts at zero and gets a gradient itself, so this ends with the first update."
    if len([length for length in trace.weights[name].shape if length > 1]) <= 2 and _only_shifts(
        case, flow, barrier, name
    ):
        return "It only shifts values whose common shift the loss ignores, as a bias before a normalisation does."
    return None


def _only_shifts(case: Case, flow: Flow, barrier: Barrier, name: str) -> bool:
    trace = case.trace
    if barrier.block is Block.ZERO:
        given, result = trace.tensors[barrier.node.inputs[barrier.slot]], trace.tensors[barrier.output]
        start = flow.main_tensor(case.tensors_of[name])
        before = (
            (hop.node for hop in flow.path(start) if hop.node.index < barrier.node.index) if start is not None else ()
        )
        is_bias = all(node.role in (Role.READ, Role.MOVE, Role.CAST, Role.ADD, Role.SUBTRACT) for node in before)
        is_added = barrier.node.role is Role.ADD or barrier.slot == barrier.node.bias
        return is_added and given.shape != result.shape and is_bias
    if trace.tensors[barrier.output].parameter != name:
        return False
    edges = flow.consumers.get(barrier.output, ())
    uses = (trace.nodes[index] for index, slot in edges if slot != trace.nodes[index].bias)
    return all(
        _first_arithmetic(flow, node).role in (Role.ADD, Role.SUBTRACT) and _is_added(flow, node) for node in uses
    )


def _first_arithmetic(flow: Flow, node: Node) -> Node:
    later = (hop.node for hop in flow.path(node.outputs[0]))
    return next(
        (each for each in (node, *islice(later, _NEARBY)) if each.role not in (Role.READ, Role.MOVE, Role.CAST)), node
    )


def _is_added(flow: Flow, node: Node) -> bool:
    """Whether the parameter enters with a plus sign: `+ b - b` cancels by mistake, not by symmetry."""
    hops = islice(flow.path(node.outputs[0]), _NEARBY)
    use = next((hop for hop in hops if hop.node.role not in (Role.READ, Role.MOVE, Role.CAST)), None)
    return node.role is Role.ADD or (use is not None and (use.node.role is Role.ADD or use.slot == 0))


def describe_zero(case: Case, flow: Flow, barrier: Barrier) -> Account:
    if barrier.block is Block.CANCEL:
        return describe_cancellation(case, flow, barrier.output, "zero")
    arrived = flow.backward.arrived.get(barrier.output)
    barrier = _first_dead_op(case.trace, _where_elements_are_dropped(flow, barrier))
    node = barrier.node
    arrival = f" The gradient arrives with norm {words.number(arrived.norm)} and leaves as zeros." if arrived else ""
    evidence, fix = _cause_of_zero(case, flow, barrier)
    return Account(Kind.ZERO_GRADIENT, node, words.op_name(node), evidence + arrival, fix)


def describe_cancellation(case: Case, flow: Flow, tensor: int, result: str) -> Account:
    """The culprit is the first op that has the tensor twice, by different roads."""
    edges = [edge for edge in flow.consumers[tensor] if (left := flow.backward.left.get(edge)) and not left.is_zero]
    nodes = [case.trace.nodes[index] for index, _ in edges]
    roads = [[node, *(hop.node for hop in islice(flow.path(node.outputs[0]), 500))] for node in nodes[:2]]
    second = {node.index for node in roads[-1]}
    meeting = next((node for node in roads[0] if node.index in second and node.role is not Role.READ), nodes[-1])
    largest = max(left.norm for edge in edges if (left := flow.backward.left[edge]))
    fork = case.trace.producer(tensor)
    evidence = (
        f"The result of {words.op_name(fork)}{words.place(fork)} reaches the loss by {len(edges)} paths. "
        "Their gradients, "
        f"of norm up to {words.number(largest)}, sum to {result}: the loss does not change with it."
    )
    fix = (
        "Look for a value that is subtracted from or divided by itself, such as a prediction compared with itself, "
        "or a normalisation over an axis of length 1."
    )
    return Account(Kind.ZERO_GRADIENT, meeting, "Cancellation", evidence, fix)


def _where_elements_are_dropped(flow: Flow, barrier: Barrier) -> Barrier:
    """A concatenation only hands on the zeros that a later slice or mask put in its part."""
    if barrier.node.role is not Role.MOVE or sum(flow.trace.tensors[t].differentiable for t in barrier.node.inputs) < 2:
        return barrier
    for hop in islice(flow.path(barrier.output), _NEARBY):
        given, result = (flow.trace.tensors[t].value for t in (hop.node.inputs[hop.slot], hop.output))
        shrinks = hop.node.role is Role.MOVE and given and result and result.size < given.size
        if shrinks or hop.node.role in (Role.SELECT, Role.RELU, Role.CLIP):
            return replace(barrier, node=hop.node, slot=hop.slot, output=hop.output)
    return barrier


def _first_dead_op(trace: Trace, barrier: Barrier) -> Barrier:
    """A ReLU that is handed nothing but zeros is the victim of the one that made them."""
    given = barrier.node.inputs[barrier.slot]
    if barrier.node.role is Role.RELU and _is_zero(trace, given):
        for tensor in origins_of_zero(trace, given):
            node = trace.producer(tensor)
            if node.role in (Role.RELU, Role.CLIP) and not _is_zero(trace, node.inputs[0]):
                return replace(barrier, node=node, slot=0, output=tensor)
    return barrier


def _cause_of_zero(case: Case, flow: Flow, barrier: Barrier) -> tuple[str, str]:
    trace, node = case.trace, barrier.node
    given, result = trace.tensors[node.inputs[barrier.slot]], trace.tensors[barrier.output]
    op, span = words.op_as_typed(node), words.value_range(given.value)
    inputs = f" Its inputs are {span}." if span else ""
    arrived = flow.backward.arrived.get(barrier.output)
    if (factor := zero_factor(trace, barrier)) is not None:
        return _zero_product(case, op, factor)
    if given.dtype == "float16" and arrived and (arrived.norm < _HALF_UNDERFLOWS_BELOW or node.role is Role.MEAN):
        fix = f"Scale the loss (`{case.spell('loss_scaler')}`), or compute this part in float32."
        return f"The gradient underflows in {op}: float16 has nothing below 6e-8.", fix
    if node.role is Role.SOFTMAX and given.shape[-1:] == (1,):
        fix = (
            f"For one output use `{case.spell('sigmoid')}`; otherwise take the softmax over "
            "the axis that holds the choices."
        )
        return f"{op} runs over an axis of length 1, so its result is the same whatever the input.", fix
    if node.role in (Role.SOFTMAX, Role.SQUASH, Role.EXP):
        return describe_saturation(case, node, barrier.slot)
    if node.role is Role.RELU:
        fix = f"Start the bias at 0 or above, or use `{case.spell('leaky_relu')}`."
        return f"Every unit of {op} is in its flat part on this batch.{inputs}", fix
    if node.role is Role.CLIP and node.scope is not None and "crossentropy" in node.scope.type_name.lower():
        fix = "If the model gives logits, pass `from_logits=True`; if it has one output, use the binary cross-entropy."
        return f"{op} clips every probability.{inputs}", fix
    if node.role is Role.CLIP:
        fix = (
            "Rescale the values so that they fall inside the bounds, "
            f"or squash them smoothly with `{case.spell('tanh')}`."
        )
        return f"{op} replaces every element by its bound.{inputs}", fix
    if node.role in (Role.SIGN, Role.ROUND):
        return f"{op} is flat everywhere.", f"Use {straight_through(case, 'x', 'result')}, or `{case.spell('tanh')}`."
    if node.role is Role.RANDOM:
        return f"{op} draws its result, and passes zeros back.", smooth_alternative(case, node, gives_floats=True)
    if node.role is Role.OTHER and "norm" in node.op.lower() and given.shape[-1:] == (1,):
        return f"{op} normalises a single value, which always gives 0.", "Remove it, or normalise over a longer axis."
    if node.role is Role.SELECT:
        return f"{op} picks this branch for no element.", "Check the condition: it may be inverted, or never true."
    if node.role is Role.SPECTRAL:
        fix = "Start from a matrix with distinct singular values: add a little noise to the identity."
        return f"The derivative of {op} is zero here; it is undefined where singular values or eigenvalues repeat.", fix
    if node.role is Role.MOVE or (given.value is not None and not given.value.size):
        return f"{op} keeps none of these elements.", "Check the indices, the slice or the mask."
    details = given.value.details if given.value is not None else None
    if result.value is not None and result.value.is_zero and details is not None and not details.zeros:
        return (
            f"The result of {op} underflows to zero.{inputs}",
            "Work with logarithms: add them in place of multiplying.",
        )
    if result.value is not None and result.value.is_zero:
        fix = "Check that it does not compare a value with itself, and start the parameters away from zero."
        return f"{op} is at its flat point: its result is exactly zero.{inputs}", fix
    return (
        f"The derivative of {op} is zero for every element here.{inputs}",
        "Use an op whose result changes with this input.",
    )


def describe_saturation(case: Case, node: Node, slot: int) -> tuple[str, str]:
    given = case.trace.tensors[node.inputs[slot]].value
    details, op, span = given.details if given else None, words.op_as_typed(node), words.value_range(given)
    width = max(abs(details.minimum or 0.0), abs(details.maximum or 0.0)) if details else 0.0
    if node.role is Role.SOFTMAX and width < 10:
        fix = "Use the probabilities one by one, for example in a cross-entropy with the labels."
        return f"The loss uses only the sum of {op}, which is always 1.", fix
    return (
        f"{op} is saturated: its inputs are {span}.",
        "Scale the inputs down: standardise the data, or use smaller initial weights.",
    )


def _zero_product(case: Case, op: str, factor: int) -> tuple[str, str]:
    trace = case.trace
    origins = origins_of_zero(trace, factor)
    weights = [
        name
        for tensor in origins
        if (name := trace.tensors[tensor].parameter) and len(trace.tensors[tensor].shape) != 1
    ]
    weights = weights or [name for tensor in origins if (name := trace.tensors[tensor].parameter)]
    if weights:
        fix = "Start the weights from small random values; only biases should start at zero."
        return f"{op} multiplies by zeros, because `{weights[0]}` is all zeros and gets no gradient either.", fix
    origin = trace.producer(origins[-1])
    evidence = f"{op} multiplies by zeros, which come from {words.op_name(origin)}{words.place(origin)}."
    return evidence, "Make that factor non-zero: check the mask, weight or input that it comes from."
