"""Losses that receive something else than they are made for: another scale, swapped sides, or labels out of range.

Tensors' details are read only where the graph leaves a doubt, since a language model's logits are its largest tensor.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

from gradviz.diagnose.advice import loss_input as advice
from gradviz.diagnose.case import Case, Site, site
from gradviz.diagnose.results import Finding, Kind, Severity
from gradviz.diagnose.rules import loss_paths
from gradviz.diagnose.rules.loss_evidence import (
    Misuse,
    finite_details,
    has_hard_labels,
    has_two_values,
    is_within,
    is_zeros_and_ones,
    width,
)
from gradviz.diagnose.rules.loss_labels import LabelChecks
from gradviz.trace.losses import Loss, logits_of
from gradviz.trace.model import Node, Trace
from gradviz.trace.roles import Purpose, Role, Scale, Sort
from gradviz.trace.source import Source
from gradviz.trace.stats import Details
from gradviz.trace.tail import Tail

_SQUASHINGS = (Purpose.SOFTMAX, Purpose.SIGMOID)
_FEWEST_TARGETS = 8
# The least error that an activation allows, as a share of that of predicting 0. A tanh leaves 0.15 of unit noise.
_NOTABLE_FLOOR, _HARMFUL_FLOOR = 0.05, 0.3
_MOST_REPEATS = 4
_OPS_TO_AN_ACTIVATION = 8


def findings(case: Case) -> Iterator[Finding]:
    """Report the first misuse of each loss, once for each line."""
    if not case.trace.has_values:
        return
    reported: set[Site] = set()
    for number in case.distinct_passes:
        tail = case.tail(number)
        losses = case.losses(number)
        for loss in _first_of_each_place(losses):
            misuse = _Inspection(tail, loss, losses).first_misuse()
            if misuse is None:
                continue
            # What swapped arguments lead to, such as an infinite derivative, has no fix of its own.
            if loss.trains_prediction and loss_paths.is_explained(case, tail, tail.origin(loss.prediction), loss.node):
                continue
            if (place := site(misuse.node)) in reported:
                continue
            reported.add(place)
            names = loss_paths.trained_through(case, number, [loss.node])
            path = {misuse.node.index, loss.node.index, *(node.index for node in loss_paths.after(tail, loss.node))}
            nodes, wording, source = [misuse.node], misuse.wording, _own_line([misuse.node, loss.node])
            yield case.finding(
                Kind.LOSS_INPUT, misuse.severity, nodes, names, wording, source=source, path=path, number=number
            )


def _own_line(nodes: list[Node]) -> Source | None:
    """Find the first line that says more than that a trainer was started."""
    stacks = (node.stack for node in nodes)
    return next((each.source for each in stacks if not each.is_under_trainer or each.source is not each.caller), None)


def _first_of_each_place(losses: list[Loss]) -> list[Loss]:
    """Leave out the repeats of a loop over time steps. A few stay, since a Keras model's outputs share a place."""
    first: dict[object, list[Loss]] = {}
    for loss in losses:
        if loss.sort not in (Sort.WEIGHTED, Sort.SIMILARITY):
            first.setdefault((loss.node.stack, loss.node.op), []).append(loss)
    return [loss for repeats in first.values() for loss in repeats[:_MOST_REPEATS]]


def squashing_before(tail: Tail, logits: int) -> Node | None:
    """The softmax or sigmoid whose result these logits are: copied, averaged, or scaled down."""
    while not _is_mixed(tail, logits):
        node = tail.trace.producer(tail.origin(logits))
        if tail.purpose(node) in _SQUASHINGS:
            return node
        operands = tail.operands(node)
        if (again := logits_of(tail, node.outputs[0])) is not None:
            logits = again
        elif len(operands) == 1 and (node.role in (Role.MEAN, Role.RANDOM) or _scales_down(tail, node, operands[0])):
            logits = operands[0]
        else:
            break
    return None


def _scales_down(tail: Tail, node: Node, operand: int) -> bool:
    before, after = tail.trace.tensors[operand].value, tail.trace.tensors[node.outputs[0]].value
    return node.role in loss_paths.SCALINGS and before is not None and after is not None and after.norm <= before.norm


def _is_mixed(tail: Tail, tensor: int) -> bool:
    """Whether it is put together from the results of different ops, as a detector's boxes and scores are."""
    for node in map(tail.trace.producer, tail.copies(tensor)):
        parts = tail.moved(node) if node.role is Role.MOVE and len(node.outputs) == 1 else []
        if len(parts) > 1 and len({tail.trace.producer(tail.origin(part)).op for part in parts}) > 1:
            return True
    return False


class _Inspection:
    """The checks of one loss. Those of its labels alone are in `LabelChecks`."""

    def __init__(self, tail: Tail, loss: Loss, all_losses: list[Loss]) -> None:
        self._tail, self._trace, self._loss, self._all_losses = tail, tail.trace, loss, all_losses
        self._last_op = tail.trace.producer(tail.origin(loss.prediction))  # of the model
        self._fused = tail.trace.conventions.losses.get(loss.node.op)

    def first_misuse(self) -> Misuse | None:
        if not self._loss.trains_prediction:
            return self._swapped()
        labels = LabelChecks(self._tail, self._loss, self._all_losses)
        checks = (
            self._softmax_of_one,
            self._squashed_twice,
            self._not_probabilities,
            self._not_log_probabilities,
            labels.out_of_range,
            self._targets_out_of_reach,
            labels.all_alike,
        )
        return next(filter(None, (check() for check in checks)), None)

    def _swapped(self) -> Misuse | None:
        """Hard labels stand where the prediction belongs. Soft ones may: that is a reverse divergence."""
        tail, loss = self._tail, self._loss
        if loss.sort not in (Sort.CLASSES, Sort.BINARY, Sort.DIVERGENCE) or not loss.trains_target:
            return None
        model_side = tail.near(loss.target)
        if any(other.trains_prediction and other.prediction in model_side for other in self._all_losses):
            return None  # a symmetric cross-entropy has both orders
        labels = finite_details(self._trace, loss.prediction)
        if labels is None or tail.runs_in(loss.node, Purpose.LOG_DENSITY) or tail.size(loss.prediction) == 1:
            return None
        is_smoothed = loss.sort is not Sort.DIVERGENCE and has_two_values(labels) and is_within(labels, 0, 1)
        is_smoothed = is_smoothed and self._last_op.role not in (Role.SOFTMAX, Role.SQUASH) and width(labels) > 0.5
        is_hard = is_zeros_and_ones(labels) if loss.sort is Sort.BINARY else has_hard_labels(labels)
        if not (is_hard or is_smoothed):
            return None
        if self._fused is None and loss.takes is not Scale.LOGITS and loss.logged == loss.prediction:
            return None  # no guard, so no loss for labels: a mask's logarithm
        return Misuse(loss.node, advice.swapped(self._trace, loss))

    def _softmax_of_one(self) -> Misuse | None:
        """Keras's losses go back to the logits of a softmax, which then lies beside the loss and not before it."""
        copies = set(self._tail.copies(self._loss.prediction))
        first = self._last_op.index
        for node in self._trace.nodes[first : first + _OPS_TO_AN_ACTIVATION]:
            is_near = node is self._last_op or not copies.isdisjoint(node.inputs)
            if is_near and self._tail.purpose(node) is Purpose.SOFTMAX and _is_all_ones(self._trace, node.outputs[0]):
                return Misuse(node, advice.softmax_of_one(self._trace, node, self._loss, node is not self._last_op))
        return None

    def _squashed_twice(self) -> Misuse | None:
        tail, loss = self._tail, self._loss
        if loss.takes is Scale.LOGITS:
            logits: int | None = loss.prediction
        elif loss.takes is Scale.VALUES or _is_mixed(tail, loss.prediction):
            return None
        elif tail.purpose(self._last_op) in _SQUASHINGS:
            logits = self._last_op.inputs[0]
        else:
            logits = logits_of(tail, self._last_op.outputs[0])
        first = None if logits is None else squashing_before(tail, logits)
        if first is None or _is_all_ones(self._trace, first.outputs[0]):
            return None
        return Misuse(first, advice.squashed_twice(self._trace, first, loss))

    def _not_probabilities(self) -> Misuse | None:
        """Values that the loss clips away, or that make an overlap meaningless."""
        loss, trace, last = self._loss, self._trace, self._last_op
        if loss.takes is not Scale.PROBABILITIES or self._tail.purpose(last) in _SQUASHINGS:
            return None
        given = finite_details(trace, loss.prediction)
        if given is None:
            return None
        is_wrong = not is_within(given, 0, math.inf)
        if loss.logged is not None:
            is_wrong = (is_wrong or (last.role is Role.RELU and given.zeros > 0)) and self._is_cross_entropy(
                loss.logged
            )
        return Misuse(loss.node, advice.not_probabilities(trace, loss, last)) if is_wrong else None

    def _is_cross_entropy(self, logged: int) -> bool:
        """Whether a target times a logarithm is one of probabilities, and not of rates or counts."""
        loss, trace = self._loss, self._trace
        clipped = finite_details(trace, logged)
        if clipped is None or not is_within(clipped, 0, 1):
            return False
        if loss.sort is not Sort.CLASSES or self._tail.runs_in(loss.node, Purpose.CROSS_ENTROPY):
            return True
        return not trace.tensors[loss.target].differentiable or has_hard_labels(finite_details(trace, loss.target))

    def _not_log_probabilities(self) -> Misuse | None:
        """A log-probability is never positive. But `nll_loss` also serves to pick an element of each row."""
        loss = self._loss
        if loss.takes is not Scale.LOG_PROBABILITIES or logits_of(self._tail, self._last_op.outputs[0]) is not None:
            return None
        given = finite_details(self._trace, loss.prediction)
        if given is None or is_within(given, -math.inf, 0):
            return None
        if loss.sort is Sort.DIVERGENCE:
            target = finite_details(self._trace, loss.target)
            if target is None or not is_within(target, -math.inf, 1):
                return None  # of intensities
        elif not loss_paths.is_term(self._tail, loss, may_be_weighted=True):
            return None
        is_squashed = self._tail.purpose(self._last_op) is Purpose.SOFTMAX
        wording = advice.not_log_probabilities(self._trace, loss, is_squashed)
        return Misuse(self._last_op if is_squashed else loss.node, wording)

    def _targets_out_of_reach(self) -> Misuse | None:
        """The model's last op cannot give the values that the loss asks for."""
        tail, trace, loss, last = self._tail, self._trace, self._loss, self._last_op
        if _is_mixed(tail, loss.prediction):
            return None
        if loss.sort is Sort.BINARY and loss.takes is Scale.LOGITS and last.role is Role.RELU:
            labels = finite_details(trace, loss.target)
            return Misuse(last, advice.logits_never_negative(trace, last)) if labels and labels.zeros else None
        is_bounded = last.role in (Role.SQUASH, Role.RELU) or tail.purpose(last) is Purpose.SOFTMAX
        if loss.sort is not Sort.DISTANCE or not is_bounded or loss.trains_target:
            return None
        size, value = tail.size(loss.target), trace.tensors[loss.target].value
        if size < _FEWEST_TARGETS or value is None or value.details is None:
            return None
        is_tanh = last.role is Role.SQUASH and tail.purpose(last) not in _SQUASHINGS
        reach = -1.0 if is_tanh else 0.0, math.inf if last.role is Role.RELU else 1.0
        floor = _least_squared_error(value.details, *reach) * size / value.norm / value.norm if value.norm else 0.0
        if not floor >= _NOTABLE_FLOOR or not loss_paths.is_term(tail, loss):
            return None
        severity = Severity.WARNING if floor >= _HARMFUL_FLOOR else Severity.INFO
        return Misuse(last, advice.out_of_reach(trace, last, loss, reach, floor), severity)


def _is_all_ones(trace: Trace, probabilities: int) -> bool:
    value = trace.tensors[probabilities].value
    return value is not None and value.size > 1 and math.isclose(value.norm**2, value.size, rel_tol=1e-3)


def _least_squared_error(targets: Details, low: float, high: float) -> float:
    """Estimate from the histogram the mean squared error of the best outputs within a range."""
    if targets.minimum is None or not targets.histogram:
        return 0.0
    step = width(targets) / len(targets.histogram)
    centres = (targets.minimum + step * (position + 0.5) for position in range(len(targets.histogram)))
    misses = (max(low - centre, centre - high, 0.0) for centre in centres)
    return sum(count * miss * miss for miss, count in zip(misses, targets.histogram, strict=True)) / targets.examined
