"""Labels that a loss is not made for: out of its range, or all alike. `loss_input` reports them."""

from __future__ import annotations

import math

from gradviz.diagnose.advice import loss_input as advice
from gradviz.diagnose.queries import is_all_zero
from gradviz.diagnose.results import Severity
from gradviz.diagnose.rules import loss_paths
from gradviz.diagnose.rules.loss_evidence import (
    Misuse,
    finite_details,
    has_two_values,
    is_within,
    is_zeros_and_ones,
)
from gradviz.trace.losses import Loss, losses_of
from gradviz.trace.roles import Purpose, Role, Sort
from gradviz.trace.tail import Tail

_NOISY_LABELS = (-0.35, 1.5)  # GANs add noise to their labels on purpose
_FAINT_LABEL = 0.01  # a 1 that was divided by 255 lies below
_VOID_LABELS = range(250, 256)  # with which data sets mark "no label"
_FEWEST_EQUAL_LABELS = 32
_FEWEST_EMPTY_PIXELS = 256
_MOST_PASSES = 8


class LabelChecks:
    """The checks of one loss's labels. `all_losses` are those of the same pass."""

    def __init__(self, tail: Tail, loss: Loss, all_losses: list[Loss]) -> None:
        self._tail, self._trace, self._loss, self._all_losses = tail, tail.trace, loss, all_losses

    def out_of_range(self) -> Misuse | None:
        return self._labels_out_of_range() or self._masks_of_bytes() or self._classes_out_of_range()

    def _labels_out_of_range(self) -> Misuse | None:
        loss, trace = self._loss, self._trace
        has_range = loss.sort in (Sort.BINARY, Sort.OVERLAP, Sort.MARGIN, Sort.DIVERGENCE)
        if not has_range or self._tail.runs_in(loss.node, Purpose.LOG_DENSITY):
            return None
        labels = finite_details(trace, loss.target)
        if labels is None or labels.maximum is None:
            return None
        fused = trace.conventions.losses.get(loss.node.op)
        if loss.sort is Sort.MARGIN:
            last = trace.producer(self._tail.origin(loss.prediction))
            is_score = fused is not None or last.role in (Role.LINEAR, Role.ADD, Role.SQUASH)
            is_wrong = is_score and is_zeros_and_ones(labels) and labels.zeros > 0
            wording = advice.hinge_labels(trace, loss) if is_wrong else None
        elif loss.sort is Sort.DIVERGENCE:
            is_logarithm = fused is not None and fused.log_target_setting in dict(loss.node.attributes)
            is_wrong = not is_within(labels, *((-math.inf, 0) if is_logarithm else (0, math.inf)))
            wording = advice.target_not_a_distribution(trace, loss, is_logarithm) if is_wrong else None
        elif not is_within(labels, *_NOISY_LABELS):
            wording = advice.labels_not_binary(trace, loss)
        else:
            is_faint = labels.minimum == 0 < labels.maximum < _FAINT_LABEL and has_two_values(labels)
            wording = advice.faint_labels(trace, loss) if is_faint and not loss.trains_target else None
        return Misuse(loss.node, wording) if wording and not loss_paths.is_masked(self._tail, loss) else None

    def _masks_of_bytes(self) -> Misuse | None:
        """Weights and counts may scale the labels of a cross-entropy over classes. Only 0 and 255 cannot be meant."""
        loss, target = self._loss, self._trace.tensors[self._loss.target]
        is_large = (
            target.differentiable and target.value is not None and target.value.norm > math.sqrt(target.value.size)
        )
        labels = finite_details(self._trace, loss.target) if loss.sort is Sort.CLASSES and is_large else None
        if labels is None or (labels.minimum, labels.maximum) != (0, 255) or not has_two_values(labels):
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
        labels = finite_details(trace, numbers)
        if labels is None or labels.maximum is None or labels.minimum is None or loss_paths.is_masked(tail, loss):
            return None
        if labels.maximum < classes or int(labels.maximum) in _VOID_LABELS:
            return None
        may_be_void = labels.maximum == classes and labels.minimum <= 0  # one extra number for "no label"
        wording = advice.classes_out_of_range(trace, numbers, classes, counts_from_one=labels.minimum >= 1)
        return Misuse(node, wording, Severity.INFO if may_be_void else Severity.WARNING)

    def all_alike(self) -> Misuse | None:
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


def _has_first_column_apart(tail: Tail, logits: int) -> bool:
    """Whether the logits are one score for each row, joined with those of other candidates."""
    tensors = tail.trace.tensors
    for node in map(tail.trace.producer, tail.near(logits)):
        parts = tail.moved(node) if node.role is Role.MOVE and node.inputs else []
        is_joined = len(parts) > 1 and tensors[node.outputs[0]].shape == tensors[logits].shape
        if is_joined and tensors[parts[0]].shape == (*tensors[logits].shape[:-1], 1):
            return True
    return False
