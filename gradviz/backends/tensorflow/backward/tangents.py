"""A forward accumulator's tangent under toggles, which only a replayed tape obeys."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import tensorflow as tf

from gradviz.backends.tensorflow import internals
from gradviz.backends.tensorflow.backward.observer import Observer
from gradviz.backends.tensorflow.backward.replay import Replayer, source_of
from gradviz.backends.tensorflow.forward.capture import Capture
from gradviz.backends.tensorflow.log_types import (
    TfPass,
    TfValue,
)


def toggled_tangent(
    capture: Capture, observer: Observer, replayer: Replayer, record: TfPass, root: TfValue, given: Sequence[Any]
) -> Any:
    """Compute the root's tangent from the `given` tangents of the sources, by two backward passes.

    A gradient is linear in its seed, so its derivative by the seed is the tangent. No other tape may be active.
    """
    sources = [source_of(holder) for holder in record.sources]
    (primal,) = capture.tensors_of([root])
    start = len(capture.log.steps)

    def differentiate() -> list[Any]:
        seed = tf.ones_like(primal)
        by_seed = internals.new_tape(False, False)
        try:
            internals.watch(by_seed, seed)
            gradients = internals.plain_tape_gradient(tape, [primal], sources, [seed])
            pairs = [(tf.convert_to_tensor(g), t) for g, t in zip(gradients, given, strict=True) if g is not None]
        finally:
            internals.pop_tape(by_seed)
        if not pairs:
            return [None]
        return list(internals.plain_tape_gradient(by_seed, [g for g, _ in pairs], [seed], [t for _, t in pairs]))

    with internals.outside_forward_mode():
        tape = replayer.tape_for(replace(record, roots=[root]))
        # The accumulator made its tangent along with the value, so on the tapes that were active then.
        with capture.setting(during=record, stack=record.stack, tapes=root.step.tapes - {record.tape}):
            seen, results = observer.observe([], differentiate)
            tangent = None if seen.raised or results[0] is None else tf.convert_to_tensor(results[0])
    if seen.raised:
        record.gradients.raised += seen.raised
        raise seen.raised[0].error
    for step in capture.log.steps[start:]:
        if step.derivative_of is not None and step.derivative_of.position >= start:
            step.derivative_of = step.derivative_of.derivative_of
    return tangent
