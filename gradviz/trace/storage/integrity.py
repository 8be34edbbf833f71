"""Checks that a trace from a file is one that a backend could have made, so that no later code has to doubt it."""

from __future__ import annotations

import math
from collections.abc import Container, Iterable

from gradviz.trace.model import BackwardPass, Failure, History, Trace
from gradviz.trace.source import Source
from gradviz.trace.stats import HISTOGRAM_BINS, Stats
from gradviz.trace.storage.codec import LARGEST_INTEGER, Malformed

MOST_DIMENSIONS = 256


def check_trace(trace: Trace) -> None:
    """Raise Malformed if the graph has a cycle, or if anything in the trace names what is not there."""
    try:
        trace.lint()
    except ValueError as error:
        raise Malformed(f"is not a graph in execution order: {str(error)[:200]!a}", "trace") from None
    nodes, tensors = range(len(trace.nodes)), range(len(trace.tensors))
    owners = {tensor: node.index for node in trace.nodes for tensor in node.outputs}
    if len(owners) != len(tensors):
        raise Malformed("holds one that is no node's output", "trace.tensors")
    for node in trace.nodes:
        check_known((node.rule, node.derivative_of), nodes, "a node", "trace.nodes")
        check_known(node.blocked, range(len(node.inputs)), "an input", "trace.nodes")
    for shape in {tensor.shape for tensor in trace.tensors} | {weight.shape for weight in trace.weights.values()}:
        check_shape(shape)
    check_known((tensor.parameter for tensor in trace.tensors), trace.weights, "a parameter", "trace.tensors")
    if any(name != weight.name for name, weight in trace.weights.items()):
        raise Malformed("lists a parameter under another's name", "trace.weights")
    for position, backward in enumerate(trace.passes):
        _check_pass(trace, backward, f"trace.passes[{position}]")
    for update in trace.updates:
        check_known(update.tensors, tensors, "a tensor", "trace.updates")
        check_known([update.passes], range(len(trace.passes) + 1), "a backward pass", "trace.updates")
        for passes in update.contents.values():
            check_known(passes, range(len(trace.passes)), "a backward pass", "trace.updates")
    check_known(trace.changes, trace.weights, "a parameter", "trace.changes")
    check_known((tensor for tensor, _ in trace.switched_off), tensors, "a tensor", "trace.switched_off")
    for disagreement in trace.disagreements:
        check_known(disagreement.nodes, nodes, "a node", "trace.disagreements")
    if (spread := trace.spread) is not None:
        check_known((spread.node, *spread.path), nodes, "a node", "trace.spread")
        check_known([spread.backward], range(len(trace.passes)), "a pass", "trace.spread")
    _check_failures(trace, [trace.failure] if trace.failure else [], "trace.failure")
    if trace.incident is not None:
        _check_history(trace.incident.history)


def check_known(names: Iterable[object], known: Container[object], what: str, where: str) -> None:
    """Raise Malformed if a name, other than None, is not among the known ones."""
    for name in names:
        if name is not None and name not in known:
            raise Malformed(f"names {what} that does not exist ({ascii(name)[:60]})", where)


def check_shape(shape: tuple[int, ...]) -> None:
    if len(shape) > MOST_DIMENSIONS or abs(math.prod(shape)) > LARGEST_INTEGER or min(shape, default=0) < -1:
        raise Malformed("a shape is one that no tensor can have")


def check_norm(norm: float | None) -> None:
    if norm is not None and norm < 0:
        raise Malformed("a norm is negative")


def check_source(source: Source) -> None:
    if source._span is not None and not 0 <= source._span[0] <= source._span[1] <= len(source.code):
        raise Malformed("a source line has an expression that lies outside it")


def check_stats(stats: Stats) -> Stats:
    check_shape(stats.shape)
    check_norm(stats.norm)
    if details := stats.details:
        counts = (details.nans, details.infs, details.zeros, details.negatives, *details.histogram)
        if not all(0 <= count <= details.examined for count in counts) or len(details.histogram) > HISTOGRAM_BINS:
            raise Malformed("has counts that do not add up", "tables.statistics")
        rows = stats.shape[0] if stats.shape else 0
        if not len(details.bad_rows) <= details.bad_row_count <= rows or any(
            not 0 <= row < rows for row in details.bad_rows
        ):
            raise Malformed("has bad rows that the tensor lacks", "tables.statistics")
        ends = [end for end in (details.minimum, details.maximum) if end is not None]
        if len(ends) == 1 or not all(map(math.isfinite, ends)) or ends != sorted(ends):
            raise Malformed("has a minimum and a maximum that do not fit together", "tables.statistics")
    return stats


def _check_pass(trace: Trace, backward: BackwardPass, where: str) -> None:
    check_known((*backward.roots, *backward.arrived, *backward.dropped), range(len(trace.tensors)), "a tensor", where)
    check_known([backward.end], range(len(trace.nodes) + 1), "a last node", where)
    check_known((*backward.requested, *backward.gradients, *backward.moves), trace.weights, "a parameter", where)
    check_known((move.landing for move in backward.moves.values()), range(len(trace.passes)), "a backward pass", where)
    for node, slot in backward.left:
        if not (0 <= node < len(trace.nodes) and 0 <= slot < len(trace.nodes[node].inputs)):
            raise Malformed(f"names an edge that does not exist ({node}, {slot})", where)
    _check_failures(trace, backward.failures, where)


def _check_failures(trace: Trace, failures: list[Failure], where: str) -> None:
    check_known(
        (at for failure in failures for at in (failure.node, failure.behind)), range(len(trace.nodes)), "a node", where
    )


def _check_history(history: History) -> None:
    if list(history.steps) != sorted(history.steps):
        raise Malformed("has steps out of order", "trace.incident.history")
    if history.losses and len(history.losses) != len(history.steps):
        raise Malformed("should have one loss for each step", "trace.incident.history")
    for norms in (*history.norms.values(), *history.changes.values()):
        if len(norms) != len(history.steps):
            raise Malformed("should have one norm for each step", "trace.incident.history")
        for norm in norms:
            check_norm(norm)
