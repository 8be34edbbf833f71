"""Things that do no harm and are worth knowing: boundaries that starve nothing, and a slide into float64."""

from __future__ import annotations

import re
from collections.abc import Iterator
from itertools import islice

from gradviz.diagnose import words
from gradviz.diagnose.case import Case, site
from gradviz.diagnose.cuts import describe_cut
from gradviz.diagnose.flow import CUTS, Barrier, Block
from gradviz.diagnose.results import Finding, Kind, Severity, State
from gradviz.trace.model import Node, Trace
from gradviz.trace.roles import Role

_MOST_BOUNDARIES = 8
# Comparisons make masks and assignments keep statistics in every healthy model.
_WORTH_A_NOTE = frozenset({Role.STOP, Role.ARGMAX, Role.ROUND, Role.EXIT, Role.HOST_CALL})
_ASKS_FOR_FLOAT64 = re.compile(r"float64|double")


def findings(case: Case) -> Iterator[Finding]:
    yield from islice(_idle_boundaries(case), _MOST_BOUNDARIES)
    yield from islice(_label_encodings(case), 1)
    yield from islice(_promotions(case), 1)


def _idle_boundaries(case: Case) -> Iterator[Finding]:
    reported = {site(case.trace.nodes[index])[:2] for index in case.covered}
    harmed = {name for finding in case.found if finding.severity is Severity.ERROR for name in finding.parameters}
    starved = {name for name, each in case.parameters.items() if name in harmed and each.state is not State.NONFINITE}
    stops, released = case.trace.toggles.stop, case.trace.toggles.release
    for number in case.distinct_passes:
        flow = case.flow(number)
        nodes = [
            n for n in flow.nodes if (n.role in _WORTH_A_NOTE and n.id not in released) or (stops and n.id in stops)
        ]
        dependent = flow.descendants(case.parameters) if nodes else set()
        for node in nodes:
            is_librarys = bool(node.label) if node.role is Role.STOP else words.is_deep_in_library(node)
            if site(node)[:2] in reported or is_librarys or node.rule is not None or dependent.isdisjoint(node.inputs):
                continue
            slot = next(slot for slot, tensor in enumerate(node.inputs) if tensor in dependent)
            block = flow.block(node, slot, node.outputs[0])
            if block in CUTS and block is not Block.OFF_TAPE:
                reported.add(site(node)[:2])
                account = describe_cut(case, flow, Barrier(block, node, slot, node.outputs[0], None))
                names = flow.parameters_behind([node.inputs[slot]]) & case.parameters.keys()
                message = "Every parameter behind it gets its gradient by another path, or needs none."
                if names & starved:
                    message = "It lies on a side path of the starved parameters; the error above is on their main path."
                title = f"{account.cause} {'is on a side path' if names & starved else 'starves nothing'}"
                fix = "Nothing to do if it is meant."
                yield case.finding(account.kind, Severity.INFO, [node], (), title, message, fix, number=number)


def _label_encodings(case: Case) -> Iterator[Finding]:
    """Labels that go through argmax and one_hot look like the cut that the same ops would make on a prediction."""
    trace, one_hot = case.trace, Role.ONE_HOT
    for number in case.distinct_passes:
        flow = case.flow(number)
        encodings = [n for n in flow.nodes if n.role is one_hot and n.inputs and not words.is_deep_in_library(n)]
        dependent = flow.descendants(trace.weights) if encodings else set()
        of_labels = [node for node in encodings if dependent.isdisjoint(node.inputs)]
        for node in of_labels:
            if len(of_labels) < len(encodings) or _follows_argmax(trace, node):
                title = f"{words.op_name(node)} is on a branch that needs no gradient"
                message = "It passes no gradient, but no parameter lies behind it: this branch needs no gradient."
                kind, fix = Kind.NON_DIFFERENTIABLE, "Nothing to do."
                yield case.finding(kind, Severity.INFO, [node], (), title, message, fix, number=number)


def _follows_argmax(trace: Trace, node: Node) -> bool:
    node = trace.producer(node.inputs[0])
    while node.role in (Role.MOVE, Role.CAST) and node.inputs:
        node = trace.producer(node.inputs[0])
    return node.role is Role.ARGMAX


def _promotions(case: Case) -> Iterator[Finding]:
    trace = case.trace
    has_float64 = "float64" in {tensor.dtype for tensor in trace.tensors}
    if not has_float64 or any(weight.dtype == "float64" for weight in trace.weights.values()):
        return
    for number in case.distinct_passes:
        flow = case.flow(number)
        for node in flow.nodes:
            if not node.outputs or trace.tensors[node.outputs[0]].dtype != "float64":
                continue
            # A float64 array that is cast down at once is ordinary NumPy data.
            uses = (trace.nodes[index] for index, _ in flow.consumers.get(node.outputs[0], ()))
            source = node.stack.source
            if words.is_deep_in_library(node) and trace.tensors[flow.roots[0]].dtype != "float64":
                return  # a library's own precision, which it casts back
            if source and _ASKS_FOR_FLOAT64.search(source.code):
                return
            if node.inputs and not all(use.role is Role.CAST for use in uses) and node.role is not Role.MOVE:
                message = (
                    f"The weights are not float64, but from {words.op_as_typed(node)} on the loss is computed in "
                    "float64, which is slow on accelerators and does not mix with float32."
                )
                fix = f"Convert the data where it enters: `{case.spell('to_float32')}`."
                title = "The computation turns float64 here"
                yield case.finding(Kind.FORWARD_ERROR, Severity.INFO, [node], (), title, message, fix, number=number)
                return
