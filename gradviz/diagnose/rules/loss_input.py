"""Losses that receive something else than they are made for: another scale, swapped sides, or labels out of range.

Tensors' details are read only where the graph leaves a doubt, since a language model's logits are its largest tensor.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

from gradviz.diagnose.advice import loss_input as advice
from gradviz.diagnose.case import Case, Site, site
from gradviz.diagnose.queries import is_all_zero
from gradviz.diagnose.results import Finding, Kind, Severity, Wording
from gradviz.diagnose.rules import loss_paths
from gradviz.trace.losses import Loss, logits_of, losses_of
from gradviz.trace.model import Node, Trace
from gradviz.trace.roles import Purpose, Role, Scale, Sort
from gradviz.trace.source import Source
from gradviz.trace.stats import Details
from gradviz.trace.tail import Tail

_SQUASHINGS = (Purpose.SOFTMAX, Purpose.SIGMOID)
_ROUNDING = 0.01  # by which a probability may miss its range
_NOISY_LABELS = (-0.35, 1.5)  # GANs add noise to their labels on purpose
_FAINT_LABEL = 0.01  # a 1 that was divided by 255 lies below
_FEWEST_TARGETS = 8
# The least error that an activation allows, as a share of that of predicting 0. A tanh leaves 0.15 of unit noise.
_NOTABLE_FLOOR, _HARMFUL_FLOOR = 0.05, 0.3
_VOID_LABELS = range(250, 256)  # with which data sets mark "no label"
_FEWEST_EQUAL_LABELS = 32
_FEWEST_EMPTY_PIXELS = 256
_MOST_REPEATS = 4
_MOST_PASSES = 8
_OPS_TO_AN_ACTIVATION = 8


@dataclass(frozen=True, slots=True)
class Misuse:
    node: Node  # the op to change
    wording: Wording
    severity: Severity = Severity.WARNING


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


def _has_first_column_apart(tail: Tail, logits: int) -> bool:
    """Whether the logits are one score for each row, joined with those of other candidates."""
    tensors = tail.trace.tensors
    for node in map(tail.trace.producer, tail.near(logits)):
        parts = tail.moved(node) if node.role is Role.MOVE and node.inputs else []
        is_joined = len(parts) > 1 and tensors[node.outputs[0]].shape == tensors[logits].shape
        if is_joined and tensors[parts[0]].shape == (*tensors[logits].shape[:-1], 1):
            return True
    return False


class _Inspection:
    """The checks of one loss."""

    def __init__(self, tail: Tail, loss: Loss, all_losses: list[Loss]) -> None:
        self._tail, self._trace, self._loss, self._all_losses = tail, tail.trace, loss, all_losses
        self._last_op = tail.trace.producer(tail.origin(loss.prediction))  # of the model
        self._fused = tail.trace.conventions.losses.get(loss.node.op)

    def first_misuse(self) -> Misuse | None:
        if not self._loss.trains_prediction:
            return self._swapped()
        checks = (
            self._softmax_of_one,
            self._squashed_twice,
            self._not_probabilities,
            self._not_log_probabilities,
            self._labels_out_of_range,
            self._masks_of_bytes,
            self._classes_out_of_range,
            self._targets_out_of_reach,
            self._labels_all_alike,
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
        labels = _details(self._trace, loss.prediction)
        if labels is None or tail.runs_in(loss.node, Purpose.LOG_DENSITY) or tail.size(loss.prediction) == 1:
            return None
        is_smoothed = loss.sort is not Sort.DIVERGENCE and _has_two_values(labels) and _is_within(labels, 0, 1)
        is_smoothed = is_smoothed and self._last_op.role not in (Role.SOFTMAX, Role.SQUASH) and _width(labels) > 0.5
        is_hard = _is_zeros_and_ones(labels) if loss.sort is Sort.BINARY else _has_hard_labels(labels)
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
        given = _details(trace, loss.prediction)
        if given is None:
            return None
        is_wrong = not _is_within(given, 0, math.inf)
        if loss.logged is not None:
            is_wrong = (is_wrong or (last.role is Role.RELU and given.zeros > 0)) and self._is_cross_entropy(
                loss.logged
            )
        return Misuse(loss.node, advice.not_probabilities(trace, loss, last)) if is_wrong else None

    def _is_cross_entropy(self, logged: int) -> bool:
        """Whether a target times a logarithm is one of probabilities, and not of rates or counts."""
        loss, trace = self._loss, self._trace
        clipped = _details(trace, logged)
        if clipped is None or not _is_within(clipped, 0, 1):
            return False
        if loss.sort is not Sort.CLASSES or self._tail.runs_in(loss.node, Purpose.CROSS_ENTROPY):
            return True
        return not trace.tensors[loss.target].differentiable or _has_hard_labels(_details(trace, loss.target))

    def _not_log_probabilities(self) -> Misuse | None:
        """A log-probability is never positive. But `nll_loss` also serves to pick an element of each row."""
        loss = self._loss
        if loss.takes is not Scale.LOG_PROBABILITIES or logits_of(self._tail, self._last_op.outputs[0]) is not None:
            return None
        given = _details(self._trace, loss.prediction)
        if given is None or _is_within(given, -math.inf, 0):
            return None
        if loss.sort is Sort.DIVERGENCE:
            target = _details(self._trace, loss.target)
            if target is None or not _is_within(target, -math.inf, 1):
                return None  # of intensities
        elif not loss_paths.is_term(self._tail, loss, may_be_weighted=True):
            return None
        is_squashed = self._tail.purpose(self._last_op) is Purpose.SOFTMAX
        wording = advice.not_log_probabilities(self._trace, loss, is_squashed)
        return Misuse(self._last_op if is_squashed else loss.node, wording)

    def _labels_out_of_range(self) -> Misuse | None:
        loss, trace = self._loss, self._trace
        has_range = loss.sort in (Sort.BINARY, Sort.OVERLAP, Sort.MARGIN, Sort.DIVERGENCE)
        if not has_range or self._tail.runs_in(loss.node, Purpose.LOG_DENSITY):
            return None
        labels = _details(trace, loss.target)
        if labels is None or labels.maximum is None:
            return None
        if loss.sort is Sort.MARGIN:
            is_score = self._fused is not None or self._last_op.role in (Role.LINEAR, Role.ADD, Role.SQUASH)
            is_wrong = is_score and _is_zeros_and_ones(labels) and labels.zeros > 0
            wording = advice.hinge_labels(trace, loss) if is_wrong else None
        elif loss.sort is Sort.DIVERGENCE:
            is_logarithm = self._fused is not None and self._fused.log_target_setting in dict(loss.node.attributes)
            is_wrong = not _is_within(labels, *((-math.inf, 0) if is_logarithm else (0, math.inf)))
            wording = advice.target_not_a_distribution(trace, loss, is_logarithm) if is_wrong else None
        elif not _is_within(labels, *_NOISY_LABELS):
            wording = advice.labels_not_binary(trace, loss)
        else:
            is_faint = labels.minimum == 0 < labels.maximum < _FAINT_LABEL and _has_two_values(labels)
            wording = advice.faint_labels(trace, loss) if is_faint and not loss.trains_target else None
        return Misuse(loss.node, wording) if wording and not loss_paths.is_masked(self._tail, loss) else None

    def _masks_of_bytes(self) -> Misuse | None:
        """Weights and counts may scale the labels of a cross-entropy over classes. Only 0 and 255 cannot be meant."""
        loss, target = self._loss, self._trace.tensors[self._loss.target]
        is_large = (
            target.differentiable and target.value is not None and target.value.norm > math.sqrt(target.value.size)
        )
        labels = _details(self._trace, loss.target) if loss.sort is Sort.CLASSES and is_large else None
        if labels is None or (labels.minimum, labels.maximum) != (0, 255) or not _has_two_values(labels):
            return None
        return Misuse(loss.node, advice.labels_not_binary(self._trace, loss))

    def _classes_out_of_range(self) -> Misuse | None:
        """A class number past the last class becomes a row of zeros, or in JAX the last class, without an error."""
        tail, trace, loss = self._tail, self._trace, self._loss
        encoding = trace.producer(tail.origin(loss.target))
        if encoding.role is Role.ONE_HOT and encoding.inputs:
            node, numbers, shape = encoding, encoding.inputs[0], trace.tensors[encoding.outputs[0]].shape
            classes = math.prod(shape) // max(tail.size(numbers), 1)
        elif loss.sort is Sort.CLASSES and loss.node.role is Role.MOVE:
            node, numbers = loss.node, tail.labels_of(loss.node)
            classes = tail.size(node.inputs[0]) // max(tail.size(node.outputs[0]), 1)
            if trace.tensors[node.inputs[0]].shape[-1] != classes:
                return None
        else:
            return None
        labels = _details(trace, numbers)
        if labels is None or labels.maximum is None or labels.minimum is None or loss_paths.is_masked(tail, loss):
            return None
        if labels.maximum < classes or int(labels.maximum) in _VOID_LABELS:
            return None
        may_be_void = labels.maximum == classes and labels.minimum <= 0  # one extra number for "no label"
        wording = advice.classes_out_of_range(trace, numbers, classes, counts_from_one=labels.minimum >= 1)
        return Misuse(node, wording, Severity.INFO if may_be_void else Severity.WARNING)

    def _targets_out_of_reach(self) -> Misuse | None:
        """The model's last op cannot give the values that the loss asks for."""
        tail, trace, loss, last = self._tail, self._trace, self._loss, self._last_op
        if _is_mixed(tail, loss.prediction):
            return None
        if loss.sort is Sort.BINARY and loss.takes is Scale.LOGITS and last.role is Role.RELU:
            labels = _details(trace, loss.target)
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

    def _labels_all_alike(self) -> Misuse | None:
        """Labels that tell nothing apart: all 0, by a cast or in every batch that was seen."""
        tail, trace, loss = self._tail, self._trace, self._loss
        if loss.sort not in (Sort.CLASSES, Sort.BINARY, Sort.OVERLAP) or loss.trains_target:
            return None
        labels = self._unencoded(loss.target)
        if not is_all_zero(trace, labels):
            return None
        for cast in map(trace.producer, tail.copies(labels)):
            if cast.role is Role.CAST and not is_all_zero(trace, cast.inputs[0]):
                return Misuse(cast, advice.labels_truncated(trace, cast))
        return self._empty_batches(labels)

    def _unencoded(self, labels: int) -> int:
        encoding = self._trace.producer(self._tail.origin(labels))
        return encoding.inputs[0] if encoding.role is Role.ONE_HOT else labels

    def _empty_batches(self, labels: int) -> Misuse | None:
        """One class for whole images, batch after batch, is a fault. A rare class may miss from a batch of rows."""
        tail, trace = self._tail, self._trace
        origin = tail.origin(labels)
        source, batches = trace.producer(origin), self._in_every_batch()
        is_data = source.role is Role.INPUT or (source.role is Role.CONSTANT and bool(source.label))
        if len(batches) < 2 or not (is_data or source.role in (Role.COMPARE, Role.ROUND)):
            return None
        count, all_labels = len(batches) * tail.size(labels), [self._unencoded(each.target) for each in batches]
        if count < _FEWEST_EQUAL_LABELS or not all(is_all_zero(trace, each) for each in all_labels):
            return None
        if len(set(all_labels)) < 2 or _has_first_column_apart(tail, self._loss.prediction):
            return None  # one array that is used again, or contrastive logits with the right answer first
        if any(other.sort is self._loss.sort and other is not self._loss for other in self._all_losses):
            return None  # such as a critic's, on real and on made examples
        has_images = sum(length > 1 for length in trace.tensors[origin].shape) > 2 and count >= _FEWEST_EMPTY_PIXELS
        wording = advice.labels_all_zero(trace, self._loss, count, len(batches))
        return Misuse(self._loss.node, wording, Severity.WARNING if has_images else Severity.INFO)

    def _in_every_batch(self) -> list[Loss]:
        """The losses of this sort in the run's first few passes."""
        passes = self._trace.passes[:_MOST_PASSES]
        return [
            each for backward in passes for each in losses_of(self._trace, backward) if each.sort is self._loss.sort
        ]


def _details(trace: Trace, tensor: int) -> Details | None:
    """The details of a tensor's values, if they are known and all finite."""
    value = trace.tensors[tensor].value
    return value.details if value is not None and value.is_finite and value.size else None


def _is_within(details: Details, low: float, high: float) -> bool:
    return low - _ROUNDING <= (details.minimum or 0.0) and (details.maximum or 0.0) <= high + _ROUNDING


def _width(details: Details) -> float:
    return (details.maximum or 0.0) - (details.minimum or 0.0)


def _has_two_values(details: Details) -> bool:
    return len(details.histogram) > 1 and not any(details.histogram[1:-1])


def _is_zeros_and_ones(details: Details) -> bool:
    ones = details.examined - details.zeros
    return _is_within(details, 0, 1) and math.isclose((details.mean or 0.0) * details.examined, ones, rel_tol=1e-5)


def _has_hard_labels(details: Details | None) -> bool:
    return details is not None and _is_zeros_and_ones(details) and 0 < details.zeros < details.examined


def _is_all_ones(trace: Trace, probabilities: int) -> bool:
    value = trace.tensors[probabilities].value
    return value is not None and value.size > 1 and math.isclose(value.norm**2, value.size, rel_tol=1e-3)


def _least_squared_error(targets: Details, low: float, high: float) -> float:
    """Estimate from the histogram the mean squared error of the best outputs within a range."""
    if targets.minimum is None or not targets.histogram:
        return 0.0
    step = _width(targets) / len(targets.histogram)
    centres = (targets.minimum + step * (position + 0.5) for position in range(len(targets.histogram)))
    misses = (max(low - centre, centre - high, 0.0) for centre in centres)
    return sum(count * miss * miss for miss, count in zip(misses, targets.histogram, strict=True)) / targets.examined
