"""What TensorFlow's backend tells the core about a run that has ended."""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf

from gradviz.backends.tensorflow import errors, internals
from gradviz.backends.tensorflow.backward.passes import TensorFlowDifferentiator
from gradviz.backends.tensorflow.backward.replay import pull_through
from gradviz.backends.tensorflow.compiled import compare_compiled_calls
from gradviz.backends.tensorflow.forward.capture import FRAMEWORK
from gradviz.backends.tensorflow.forward.hooks import Hooks
from gradviz.backends.tensorflow.forward.layers import as_variable
from gradviz.backends.tensorflow.log_types import (
    TfHolder,
    TfLog,
    TfPass,
    TfStep,
    TfValue,
)
from gradviz.backends.tensorflow.measure import distances, is_numeric, sample_tensors, value_stats
from gradviz.backends.tensorflow.moving import move_to_host
from gradviz.backends.tensorflow.parameters import Naming, wrt_leaves
from gradviz.backends.tensorflow.probes import verify_ops
from gradviz.backends.tensorflow.reader import measures_for
from gradviz.backends.tensorflow.state import Moment, read
from gradviz.backends.tensorflow.vocabulary import CONVENTIONS, SPELLING
from gradviz.errors import UsageError
from gradviz.record.assemble import Measures, failure_of
from gradviz.record.backend import Answers, Recorder
from gradviz.record.cpython.patches import Patches
from gradviz.record.edits import Edits
from gradviz.record.failures import failure_of_passes
from gradviz.record.links import link_earlier
from gradviz.record.log import ancestry
from gradviz.record.movement import Gauge
from gradviz.record.passes import exit_behind, is_a_loss, pick_loss
from gradviz.record.request import read_after_run
from gradviz.record.run import Run
from gradviz.trace.model import Failure, Trace
from gradviz.trace.roles import Role
from gradviz.trace.source import NO_STACK
from gradviz.trace.stats import Array, Stats

_PASSES_WITH_NAMES = 2  # whose local names are searched: a GAN has two, and a loop's later ones repeat them


class TensorFlowAnswers(Answers):
    log: TfLog

    def __init__(
        self, hooks: Hooks, result: object, error: BaseException | None, make_recorder: Callable[..., Recorder]
    ) -> None:
        capture = hooks.capture
        super().__init__(capture.run, capture.log, result, error, capture.keeper)
        self._hooks = hooks
        self._make_recorder = make_recorder
        self._reached: dict[TfPass, Container[TfValue]] = {}  # by each pass, before any closer look
        self._first_values: Moment = {}
        with self.reading():
            self._wrt = read_after_run(self.run.options.wrt, wrt_leaves, error is None)
            self._returned = self._value_of_loss(pick_loss(result))
            capture.is_recording = False
            self.keeper.tidy()
            namespaces = [self.run.target.names(), *(record.names for record in self.log.passes[:_PASSES_WITH_NAMES])]
            self._naming = Naming(capture, list(hooks.keras.called.values()), namespaces, hooks.sessions.originals())

    def reading(self) -> AbstractContextManager[object]:
        return internals.eager_mode()

    def shape_of(self, value: TfValue) -> tuple[int, ...]:
        return internals.shape_of(value.live)

    def stats_of(self, value: TfValue) -> Stats | None:
        return value_stats(value)

    def loss_to_differentiate(self) -> TfValue | None:
        log = self.log
        returned = self._returned
        has_parameters = self._wrt is not None or any(h.is_variable and h.live.trainable for h in log.holders)
        if returned is None or (log.passes and not has_parameters):
            return None
        is_loss = is_a_loss(log, returned, _size, self._naming.is_trainable)
        return returned if is_loss and not self._hooks.vectorised.rule_out(returned, _size(returned)) else None

    def name_parameters(self, records: Sequence[TfPass]) -> Sequence[TfHolder]:
        for record in records:
            self._naming.name_sources(record)
        self._naming.choose(self._wrt, records)
        for holder in list(self.log.holders):
            if holder.weight is not None and not holder.versions:
                self._hooks.capture.version_of(holder, NO_STACK)
        return self._naming.chosen

    def seed_from(self, direction: Array, root: TfValue) -> Any:
        dtype = root.live.dtype
        return tf.cast(direction, dtype) if dtype.is_floating or dtype.is_complex else None

    def refuse_misuse(self, records: Sequence[TfPass]) -> None:
        if records or not self._hooks.vectorised.were_taken:
            super().refuse_misuse(records)

    def label_leaves(self, records: Sequence[TfPass]) -> None:
        self._naming.label_leaves()
        log = self.log
        leaves = [
            step for step in log.steps if step.label and step.role in (Role.INPUT, Role.CONSTANT) and not step.link
        ]
        leaves = [step for step in leaves if step.outputs[0].holder is None and step.outputs[0].live.dtype.is_floating]
        if not (leaves and records):
            return
        read = {value.holder for value in ancestry(root for record in records for root in record.roots)}
        # Only a parameter that the loss never read, or a scalar leaf, suggests a value computed before the run.
        is_unread = any(holder.weight is not None and holder not in read for holder in log.holders)
        if is_unread or any(_size(step.outputs[0]) == 1 for step in leaves):
            link_earlier(leaves, self._naming.aliases(), self.run.stacks)

    def release_graph(self, records: Sequence[TfPass]) -> None:
        """Only note the variables' first values, for toggles: no tensor holds on to a graph."""
        read = (holder for holder in self.log.holders if holder.is_variable and holder.versions)
        first = {internals.tensor_id(holder.live.handle): (holder.live, holder.versions[0].live) for holder in read}
        first |= self._hooks.capture.variables.saved
        self._first_values = {key: pair for key, pair in first.items() if type(pair[1]) is internals.EagerTensor}

    def empty_trace(self) -> Trace:
        return Trace(FRAMEWORK, conventions=CONVENTIONS, spelling=SPELLING, has_values=self._hooks.sessions.has_values)

    def measures(self, trace: Trace) -> Measures:
        return measures_for(trace, self._hooks.capture.holds.meter)

    def complete_nodes(self, trace: Trace, steps: Sequence[TfStep], records: Sequence[TfPass]) -> None:
        self._hooks.capture.holds.meter.flush()

    def differentiator(self, edits: Edits, as_run: bool) -> TensorFlowDifferentiator:
        return TensorFlowDifferentiator(self._hooks, edits, as_run, self._reached)

    def gauge(self) -> Gauge | None:
        if self._hooks.sessions.has_work:  # a graph's updates are not run
            return None
        return Gauge(
            lambda value: None if value.is_gone else value.live,
            lambda holder: read(holder.live) if holder.is_variable else holder.live,
            sample_tensors,
            distances,
        )

    def failure(self, trace: Trace) -> Failure | None:
        if self._hooks.sessions.has_work:  # a graph's exception has no op to show, but gradviz's own run of it has
            in_passes = failure_of_passes(trace)
            if in_passes or self.log.raised:
                return in_passes or failure_of(self.log.raised[-1])
        return super().failure(trace)

    def is_about_missing_gradients(self, error: BaseException) -> bool:
        return errors.is_about_missing_gradients(error)

    def explained(self, failure: Failure) -> Failure:
        return failure if self.error is None else replace(failure, advice=errors.advice_for(self.error))

    def verify(self, trace: Trace, steps: Sequence[TfStep]) -> None:
        verify_ops(self._hooks, steps, trace, self.run)

    def compare_compiled(self, trace: Trace, records: Sequence[TfPass]) -> None:
        with self.reading():
            compare_compiled_calls(self._hooks, records, trace, self.run)

    def pull(self, step: TfStep, slots: Sequence[int], arriving: Sequence[Any]) -> Sequence[Any]:
        return pull_through(step, slots, arriving)

    def leave_device(self) -> None:
        with self.reading():
            self._first_values = move_to_host(self._hooks, self._first_values)
        self.result = None

    def has_compiled_calls(self) -> bool:
        return bool(self._hooks.functions.calls)

    def needs_code(self, trace: Trace) -> bool:
        return not self._hooks.sessions.has_work and super().needs_code(trace)  # a graph has only its values

    def needs_other_workers(self) -> bool:
        return self._hooks.capture.has_other_workers

    def rerecorder(self, edits: Edits) -> Callable[[Run], Recorder] | None:
        if self.needs_other_workers():
            return None
        return lambda run: self._make_recorder(run, edits, self._hooks, self._first_values)

    @contextmanager
    def replaying(self) -> Iterator[None]:
        with Patches() as patches, self.reading():
            self._hooks.install_for_replay(patches)
            yield

    def close(self) -> None:
        super().close()
        hooks = self._hooks
        hooks.capture.origins.clear()
        hooks.capture.draws.clear()
        hooks.functions.calls.clear()
        hooks.tapes.records.clear()
        del self._naming, self._wrt, self._first_values

    def _value_of_loss(self, loss: object) -> TfValue | None:
        """Find the value that the code ended in, running anything symbolic. An exception of that becomes the run's."""
        capture, sessions = self._hooks.capture, self._hooks.sessions
        if tf.is_symbolic_tensor(loss) or sessions.has_work:
            sessions.watch_symbolic(leaf for _, leaf, _ in self._wrt or ())
            try:
                loss = sessions.loss_of(loss)
            except UsageError:
                raise
            except Exception as raised:
                self.error = raised
                return None
        if self._wrt is not None:
            self._wrt = [(name, sessions.eager_version(leaf), alone) for name, leaf, alone in self._wrt]
        if isinstance(loss, tf.distribute.DistributedValues) and not isinstance(loss, tf.Variable):
            parts = internals.per_replica(loss)
            loss = tf.add_n(parts) if all(map(is_numeric, parts)) and not capture.log.passes else parts[0]
        if isinstance(loss, tf.RaggedTensor):
            loss = loss.flat_values
        elif isinstance(loss, tf.SparseTensor):
            loss = loss.values
        elif as_variable(loss) is not None and not capture.log.passes:
            loss = tf.convert_to_tensor(loss)
        elif (left := exit_behind(loss, capture.log)) is not None:
            with capture.setting(stack=left):
                loss = tf.constant(np.asarray(loss))
        return capture.value_of(loss, NO_STACK) if is_numeric(loss) else None


def _size(value: TfValue) -> int:
    return math.prod(internals.shape_of(value.live))
