"""What to say about a place where the gradient is cut: its kind, its evidence and its fix."""

from __future__ import annotations

import re
from dataclasses import dataclass

from gradviz.diagnose import words
from gradviz.diagnose.case import Case
from gradviz.diagnose.flow import Barrier, Block, Flow
from gradviz.diagnose.results import Kind
from gradviz.trace.model import Link, Node
from gradviz.trace.roles import Role
from gradviz.trace.source import Source, expression, short_place


@dataclass(frozen=True, slots=True)
class Account:
    kind: Kind
    node: Node
    cause: str  # the subject of the title: "stop_gradient"
    evidence: str
    fix: str
    source: Source | None = None  # where that is not the node's own


def describe_cut(case: Case, flow: Flow, barrier: Barrier) -> Account:
    if barrier.block is Block.STOP:
        return _stop(case, flow, barrier)
    if barrier.block is Block.NO_DERIVATIVE:
        return _no_derivative(case, flow, barrier)
    if barrier.block is Block.EXIT:
        return _exit(case, flow, barrier)
    return _off_tape(case, flow, barrier)


def _arrival(flow: Flow, tensor: int, where: str = "here") -> str:
    """The gradient may arrive a few integer or host steps further on."""
    for candidate in (tensor, *(hop.output for hop, _ in zip(flow.path(tensor), range(50), strict=False))):
        arrived = flow.backward.arrived.get(candidate)
        is_formal = arrived is not None and arrived.is_zero and not flow.trace.tensors[candidate].differentiable
        if arrived is not None and not is_formal and flow.trace.has_values:  # some frameworks hand integers zeros
            return f"The gradient arrives {where} with norm {words.number(arrived.norm)} and goes no further."
        if flow.trace.tensors[candidate].differentiable:
            break
    return ""


def _join(*sentences: str) -> str:
    return " ".join(filter(None, sentences))


def _stop(case: Case, flow: Flow, barrier: Barrier) -> Account:
    node = barrier.node
    arrival = _arrival(flow, barrier.output)
    if node.id in case.trace.toggles.stop:
        evidence = _join(f"A toggle stops the gradient at {words.op_name(node)}.", arrival)
        return Account(Kind.STOP_GRADIENT, node, "The toggled stop", evidence, "Lift the toggle.")
    name = case.spell("stop").partition("(")[0].rpartition(".")[2] or node.op
    if (lift := case.phrase(f"lift {node.label}", case.phrase(f"lift {node.op}", ""))) != "":
        whose = f"The library's `{node.label}` runs this under `{node.op}`." if node.label else ""
        evidence = _join(whose, arrival) or "This explicit stop lets no gradient through."
        return Account(Kind.STOP_GRADIENT, node, f"`{node.op}`", evidence, lift)
    freeze = f"If that part is meant to stay fixed, freeze it (`{case.spell('freeze', 'layer')}`)."
    if node.label:
        evidence = _join(f"The library's `{node.label}` holds a stop on this argument.", arrival)
        return Account(
            Kind.STOP_GRADIENT, node, name, evidence, f"Write out what it computes, without the stop. {freeze}"
        )
    evidence = arrival or "This explicit stop lets no gradient through."
    return Account(
        Kind.STOP_GRADIENT, node, name, evidence, f"Remove the stop, and use its argument directly. {freeze}"
    )


def straight_through(case: Case, soft: str, hard: str) -> str:
    return f"`{soft} + {case.spell('stop', f'{hard} - {soft}')}`"


def _no_derivative(case: Case, flow: Flow, barrier: Barrier) -> Account:
    node, trace = barrier.node, case.trace
    given, result = trace.tensors[node.inputs[barrier.slot]], trace.tensors[barrier.output]
    op, cause = words.op_as_typed(node), words.op_name(node)
    if not given.differentiable:
        evidence = f"`{given.parameter}` holds {given.dtype} values, and only floating-point values have gradients."
        return Account(Kind.NON_DIFFERENTIABLE, node, f"The {given.dtype} dtype", evidence, "Create it from floats.")
    if node.role is Role.CUSTOM and trace.nodes[given.producer].rule == node.index:
        evidence = (
            f"The custom rule of `{node.op}` covers only its arguments, and it uses a tensor that it closes over."
        )
        return Account(
            Kind.NON_DIFFERENTIABLE, node, cause, evidence, "Pass that tensor as an argument, and return its gradient."
        )
    if node.role is Role.CUSTOM:
        evidence = f"The custom rule of `{node.op}` returns None for argument {barrier.slot + 1}."
        fix = "Return a gradient for that argument."
        return Account(Kind.NON_DIFFERENTIABLE, node, cause, _join(evidence, _arrival(flow, barrier.output)), fix)
    if result.differentiable:
        which = f" to input {barrier.slot + 1}" if len(node.inputs) > 1 else ""
        evidence = _join(f"{op} passes no gradient{which}.", _arrival(flow, barrier.output))
    else:
        evidence = _join(
            f"{op} turns {given.dtype} into {result.dtype}, which has no gradient.",
            _arrival(flow, barrier.output, "at its result"),
        )
    fix = case.phrase(f"differentiate {node.op}", smooth_alternative(case, node, result.differentiable))
    return Account(Kind.NON_DIFFERENTIABLE, node, cause, evidence, fix)


def smooth_alternative(case: Case, node: Node, gives_floats: bool) -> str:
    if node.role is Role.ARGMAX:
        return (
            f"Train on the soft choice, `{case.spell('softmax', 'scores')}`, and keep the argmax for metrics. "
            f"For a hard one-hot choice in the forward pass, use {straight_through(case, 'soft', 'hard')}."
        )
    if node.role is Role.COMPARE:
        return f"Replace the threshold by a smooth one, `{case.spell('sigmoid', '(x - threshold) * sharpness')}`."
    if node.role in (Role.ROUND, Role.CAST):
        return (
            "Use the unrounded value in the loss, or round straight through: "
            f"{straight_through(case, 'x', case.spell('round'))}."
        )
    if node.role is Role.RANDOM:
        return (
            "Draw noise that does not depend on the parameters and transform it (`mean + scale * noise`); "
            "to shuffle, shuffle indices and gather."
        )
    if not gives_floats:
        return "Build the loss from floating-point values, such as the scores, not from indices, counts or text."
    return (
        f"Use differentiable ops here, or pass the gradient straight through: {straight_through(case, 'x', 'result')}."
    )


def _exit(case: Case, flow: Flow, barrier: Barrier) -> Account:
    node, math = barrier.node, case.spell("math")
    functions = {frame._function for frame in node.stack.library_frames}
    if node.role is Role.ASSIGN:
        return _assignment(case, node, _arrival(flow, barrier.output, f"at the {case.phrase('leaf', 'variable')}"))
    if node.role is Role.HOST_CALL:
        name = f"`{node.label or node.op}`"
        evidence = _join(f"{name} runs NumPy code, which autodiff cannot see.", _arrival(flow, barrier.output))
        fix = f"Write the function with `{math}` ops, or wrap it in a custom gradient that supplies its derivative."
        return Account(Kind.LEFT_GRAPH, node, name, evidence, fix)
    entry = next(flow.path(barrier.output), None)
    back = ""
    if entry is not None:
        how = "an equal value" if entry.node.link is Link.SAME_VALUE else "a value that the code computes from it"
        back = f"Later {how} comes back as a constant{words.place(entry.node)} (this link is inferred)."
    arrival = _arrival(flow, entry.output, "there") if entry is not None else ""
    if functions & {"predict", "predict_on_batch"}:
        evidence = _join("`predict` returns NumPy arrays, which have no history.", back, arrival)
        return Account(
            Kind.LEFT_GRAPH, node, "`predict`", evidence, "Call the model itself: `model(x, training=True)`."
        )
    evidence = _join(f"{words.op_as_typed(node)} takes the value out of the graph.", back, arrival)
    fix = f"Keep it a tensor all the way to the loss: use `{math}` ops in place of NumPy, SciPy or Python arithmetic."
    typed = expression(node.stack.source) if node.stack.source is not None else ""
    called = re.match(r"[\w.]+(?=\()", typed)
    cause = f"`{called[0]}`" if called and node.op.strip("()") not in typed else words.op_name(node)
    return Account(Kind.LEFT_GRAPH, node, cause, evidence, fix)


def _assignment(case: Case, node: Node, arrival: str) -> Account:
    if any("metrics" in frame.file for frame in node.stack.library_frames):
        evidence = "A metric object adds the value to a variable and returns that variable, which has no history."
        fix = "Use the tensor itself, or the loss class or function of the same name, and keep the metric for logging."
        return Account(Kind.LEFT_GRAPH, node, "A metric object", _join(evidence, arrival), fix)
    if node.label != "assign":
        evidence = _join(
            f"`{node.label}` copies the value into a new {case.phrase('leaf', 'variable')}, which has no history.",
            arrival,
        )
        return Account(
            Kind.LEFT_GRAPH, node, f"`{node.label}`", evidence, "Use the tensor itself, without wrapping it."
        )
    evidence = _join("Assigning copies the value into a variable, and reading it back gives no history.", arrival)
    fix = "Go on with the tensor that you computed, not with the variable; assign it only to keep it for later."
    return Account(Kind.LEFT_GRAPH, node, f"`{case.phrase('assign', 'assign')}`", evidence, fix)


def _off_tape(case: Case, flow: Flow, barrier: Barrier) -> Account:
    first, last = barrier.node, case.trace.producer(barrier.output)
    arrival = _arrival(flow, barrier.output)
    if first.link is Link.EARLIER:
        evidence = (
            f"`{first.label}` was computed from the weights before this step ran, so to autodiff it is a constant"
        )
        fix = f"Compute `{first.label}` inside the step, each time."
        return Account(
            Kind.NOT_RECORDED,
            first,
            f"Computing `{first.label}` beforehand",
            _join(f"{evidence} (this link is inferred from the source).", arrival),
            fix,
        )
    if first.derivative_of is not None and (advice := case.phrase("inner gradient", "")):
        evidence = _join("This inner gradient was taken without a graph of its own, so it is a constant.", arrival)
        return Account(Kind.NOT_RECORDED, first, "The unrecorded inner gradient", evidence, advice)
    if first.label and first.role in (Role.MOVE, Role.READ):
        evidence = _join(
            f"`{first.label}` passes gradients only to its positional arguments, and this is not one.", arrival
        )
        return Account(Kind.NOT_RECORDED, first, f"`{first.label}`", evidence, "Pass it in as a positional argument.")
    # After ops that the tape saw, the first that it missed; else the last, whose result it took for a constant.
    follows_tape = flow.backward.tape in case.trace.producer(first.inputs[barrier.slot]).tapes
    node = first if follows_tape and first.derivative_of is None else last
    source = _beside_the_tape(node, flow)
    what = "This inner gradient was taken" if node.derivative_of is not None else f"{words.op_name(node)} ran"
    taken_at = flow.backward.stack.source
    whose = f" whose gradient is taken at {short_place(taken_at)}" if taken_at and flow.backward.by_user else ""
    evidence = _join(f"{what} while the tape{whose} was not recording.", arrival)
    fix = f"Move this line, and all that leads from the parameters to the loss, inside `{case.spell('tape')}`"
    if node.derivative_of is not None:
        fix = (
            f"Take the inner gradient inside an outer `{case.spell('tape')}`, and differentiate the loss with that one"
        )
    return Account(
        Kind.NOT_RECORDED,
        node,
        "Running outside the tape",
        evidence,
        fix + case.phrase("paused tape", "") + ".",
        source,
    )


def _beside_the_tape(node: Node, flow: Flow) -> Source | None:
    """The line to move is in the function that holds the tape, however deep the op ran."""
    recorded = next(
        (other for other in reversed(flow.nodes) if flow.backward.tape in other.tapes and other.inputs), None
    )
    theirs = (flow.backward.stack if flow.backward.by_user or recorded is None else recorded.stack).user_frames
    for ours, other in zip(node.stack.user_frames, theirs, strict=False):
        if (ours.file, ours.line) != (other.file, other.line):
            return ours if (ours.file, ours._function) == (other.file, other._function) else None
    return None
