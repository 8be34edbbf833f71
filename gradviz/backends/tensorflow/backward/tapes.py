"""The user's own differentiation: tapes, `tf.gradients` in opened functions, and forward accumulators."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import tensorflow as tf

from gradviz.backends.tensorflow import internals
from gradviz.backends.tensorflow.backward.leftovers import Leftovers
from gradviz.backends.tensorflow.backward.observer import Observer
from gradviz.backends.tensorflow.backward.replay import Replayer, TapeRecord, source_of
from gradviz.backends.tensorflow.backward.tangents import toggled_tangent
from gradviz.backends.tensorflow.errors import classify_backward
from gradviz.backends.tensorflow.forward.capture import Capture, Origin, untagged
from gradviz.backends.tensorflow.log_types import (
    Attrs,
    TfGradients,
    TfHolder,
    TfPass,
    TfTensor,
    TfValue,
)
from gradviz.record.cpython.patches import Patches
from gradviz.record.edits import Edits
from gradviz.record.log import OWN_TAPE, PassRecord, Raised
from gradviz.record.source.files import is_user_file
from gradviz.trace.model import FailureKind
from gradviz.trace.roles import Role


class Tapes:
    def __init__(self, capture: Capture, observer: Observer, edits: Edits) -> None:
        self._capture = capture
        self._observer = observer
        self.has_toggles = bool(edits.toggles)
        capture.keeper.repeats_passes = self.has_toggles
        self.records = {OWN_TAPE: TapeRecord(OWN_TAPE, 0, watches_variables=True)}
        self.replayer = Replayer(capture, self.records, observer, edits)
        self._known: dict[int, TapeRecord] = {}  # by id, since holding a tape would hold its tensors
        self._leftovers = Leftovers(capture)
        self._active: list[Any] = []
        self._forward: dict[int, TfPass] = {}  # by tape number
        self._given: dict[TfPass, list[Any]] = {}  # the tangents of each one's sources, kept under toggles

    def install(self, patches: Patches) -> None:
        patches.wrap(*internals.NEW_TAPE, self._new_tape)
        patches.wrap(*internals.PUSH_TAPE, self._push)
        patches.wrap(*internals.POP_TAPE, self._pop)
        patches.wrap(*internals.WATCH, self._watch)
        patches.wrap(*internals.WATCH_VARIABLE, self._watch)
        patches.wrap(*internals.TAPE_GRADIENT, self._tape_gradient, self._capture.run.rehearsal.on_pass_elsewhere)
        patches.wrap(*internals.GRAPH_GRADIENTS, self._graph_gradients)
        patches.wrap(*internals.WATCH_PRIMALS, self._watch_primals)
        patches.wrap(*internals.PUSH_ACCUMULATOR, self._push)
        patches.wrap(*internals.POP_ACCUMULATOR, self._pop)
        patches.wrap(tf.autodiff.ForwardAccumulator, "jvp", self._jvp)
        patches.callback(internals.set_jvp_function, internals.plain_jvp_function)
        internals.set_jvp_function(patches.guard(internals.plain_jvp_function, self._tangent))
        patches.callback(self._known.clear)

    def record_of(self, tape: Any, watches_variables: bool = True) -> TapeRecord:
        if id(tape) not in self._known:
            record = TapeRecord(len(self.records), len(self._capture.log.steps), watches_variables)
            self.records[record.number] = record
            self._known[id(tape)] = record
        return self._known[id(tape)]

    def _new_tape(self, original: Any, persistent: bool = False, watch_accessed_variables: bool = True) -> Any:
        tape = original(persistent, watch_accessed_variables)
        self._known.pop(id(tape), None)  # an earlier tape had this id
        if self._capture.sees_ops:
            if not self._active:
                self._await_pass()
            self._activate(tape, watch_accessed_variables)
        return tape

    def _await_pass(self) -> None:
        """Have all anchors from here on wait for the pass of a new tape, however many its forward ops make."""
        keeper = self._capture.keeper
        keeper.repeats_passes = self.has_toggles  # the last tape may have had no pass
        keeper.tidy()
        keeper.repeats_passes = True

    def _end(self, record: TfPass) -> None:
        keeper = self._capture.keeper
        keeper.after_pass(record)
        keeper.repeats_passes = self.has_toggles or bool(self._active)

    def _push(self, original: Any, tape: Any) -> None:
        original(tape)
        if self._capture.sees_ops:
            self._activate(tape)

    def _activate(self, tape: Any, watches_variables: bool = True) -> None:
        self._capture.tapes |= {self.record_of(tape, watches_variables).number}
        self._active.append(tape)

    def _pop(self, original: Any, tape: Any) -> None:
        original(tape)
        if any(tape is other for other in self._active):
            self._active = [other for other in self._active if other is not tape]
            self._capture.tapes -= {self.record_of(tape).number}

    def _watch(self, original: Any, tape: Any, source: Any) -> None:
        original(tape, source)
        if self._capture.sees_ops:
            self._note_watch(self.record_of(tape), source)

    def _note_watch(self, record: TapeRecord, source: Any) -> None:
        capture = self._capture
        for each in _copies_of(source):
            tensor = each.handle if hasattr(each, "handle") else each
            if type(tensor) is internals.EagerTensor:
                capture.value_of(tensor, capture.here()).derived = True
                record.watched.append((len(capture.log.steps), tensor))

    def _holder(self, source: Any) -> TfHolder:
        variable = self._capture.variable_at(source) if source.dtype == tf.resource else None
        return variable or self._capture.holder_of(source)

    def begin(self, roots: Sequence[TfTensor], sources: Sequence[Any], tape: int, seeds: Any) -> TfPass:
        """Log a pass that is about to be taken."""
        capture = self._capture
        stack = capture.here()
        capture.loops.note_pass()
        values = [capture.value_of(root, stack) for root in roots]
        holders = [self._holder(source) for source in sources]
        record = PassRecord(values, holders, stack, tape, len(capture.log.steps), seeds)
        record.names = capture.run.stacks.user_locals()
        for holder in holders:
            holder.is_source = True
        self._leftovers.note_names(record)
        capture.log.passes.append(record)
        return record

    def _run(self, record: TfPass, differentiate: Callable[[], Sequence[Any]]) -> Sequence[Any]:
        capture = self._capture
        keeps_ops = len(capture.tapes) > 1 or not self._is_taken_by_keras()
        with capture.setting(during=record, stack=record.stack, is_recording=keeps_ops):
            record.gradients, results = self._observer.observe(record.sources, differentiate)
        if record.gradients.raised:  # the results hold stand-ins, which the user's code must never apply
            self._end(record)
            raise record.gradients.raised[0].error
        self._mark_beginning(record)
        self.note_results(record, results)
        return results

    def _is_taken_by_keras(self) -> bool:
        """Say whether Keras's own `train_step` is taking the running pass.

        It hands the gradients straight to the optimizer, so no loss can depend on the ops of that pass.
        """
        for frame in reversed(self._capture.run.stacks.checked_frames()):
            if frame.f_code in self._capture.keras_train_steps:
                return True
            if is_user_file(frame.f_code.co_filename):
                break
        return False

    def _mark_beginning(self, record: TfPass) -> None:
        """Mark the pass's first ops as the root's derivative, so that a rerun knows that toggles change them.

        They make the seed, or zeros for a missing gradient, and so come from no rule.
        """
        for step in self._capture.log.steps[record.end :]:
            if step.derivative_of is not None:
                break
            if step.during is record:
                step.derivative_of = record.roots[0].step

    def note_results(self, record: TfPass, results: Sequence[Any]) -> None:
        capture, dense = self._capture, {}
        for source, result in zip(record.sources, results, strict=False):
            if type(result) is not internals.EagerTensor:
                record.results.append(None)
                continue
            key = internals.tensor_id(result)
            record.results.append(capture.values.get(key))
            if key not in capture.values:
                capture.origins[key] = Origin(Role.GRADIENT, record.stack)
            dense[source] = result
        self._leftovers.note_gradients(record, dense)
        self._end(record)
        if not any(holder.is_variable and holder.live.trainable for holder in capture.log.holders):
            capture.loops.note_update()  # with no variable in sight, only rebinding a tensor can be the update

    def _tape_gradient(self, original: Any, tape: Any, target: Any, sources: Any, *args: Any, **kwargs: Any) -> Any:
        if not self._capture.sees_ops or self._observer.depth or self._capture.during is not None or not target:
            return original(tape, target, sources, *args, **kwargs)
        record = self.begin(target, sources, self.record_of(tape).number, kwargs.get("output_gradients"))
        record.zeros_for_none = wants_zeros(kwargs.get("unconnected_gradients"))
        if self.has_toggles:
            with self.others_paused():
                tape = self.replayer.tape_for(record)
        return self._run(record, lambda: original(tape, target, sources, *args, **kwargs))

    def _graph_gradients(self, original: Any, ys: Any, xs: Any, grad_ys: Any = None, *args: Any, **kwargs: Any) -> Any:
        """Answer `tf.gradients` inside a function that now runs eagerly. Every op of the run counts as recorded."""
        if not self._capture.sees_ops or not self._capture.opened_functions:
            return original(ys, xs, grad_ys, *args, **kwargs)
        # TensorFlow passes its options by position: these are `stop_gradients` and `unconnected_gradients`.
        stops, unconnected = args[4:6] if len(args) > 5 else (None, tf.UnconnectedGradients.NONE)
        if stops is not None:
            raise RuntimeError("tf.gradients with stop_gradients needs a graph.")
        raw = tf.nest.flatten(xs)
        sources = [x.handle if hasattr(x, "handle") else x for x in raw]
        seeds = None if grad_ys is None else tf.nest.flatten(grad_ys)
        roots = [tf.convert_to_tensor(y) for y in tf.nest.flatten(ys)]
        record = self.begin(roots, sources, OWN_TAPE, seeds)
        record.zeros_for_none = wants_zeros(unconnected)
        with self.others_paused():
            tape = self.replayer.tape_for(record, extra=sources)
        return self._run(record, lambda: internals.plain_tape_gradient(tape, roots, sources, seeds, raw, unconnected))

    @contextmanager
    def others_paused(self) -> Iterator[None]:
        tapes = [tape for tape in self._active if not isinstance(tape, tf.autodiff.ForwardAccumulator)]
        for tape in tapes:
            internals.pop_tape(tape)
        try:
            yield
        finally:
            for tape in tapes:
                internals.push_tape(tape)

    def _watch_primals(self, original: Any, accumulator: Any, primals: Any, tangents: Any) -> None:
        original(accumulator, primals, tangents)
        self._known.pop(id(accumulator), None)
        if self._capture.sees_ops:
            tape = self.record_of(accumulator, watches_variables=False)
            for primal in tf.nest.flatten(primals):
                self._note_watch(tape, primal)
            holders = [self._holder(tensor) for _, tensor in tape.watched]
            record = PassRecord([], holders, self._capture.here(), tape.number, tape.start, forward_mode=True)
            self._forward[tape.number] = record
            self._capture.accumulators.add(tape.number)
            if self.has_toggles:
                pairs = zip(tf.nest.flatten(primals), tf.nest.flatten(tangents), strict=True)
                self._given[record] = [
                    tf.convert_to_tensor(tangent, primal.dtype) for primal, tangent in pairs for _ in _copies_of(primal)
                ]

    def _tangent(self, original: Any, op: str, attrs: Attrs, *rest: Any) -> Any:
        attrs, step = untagged(attrs)
        capture = self._capture
        record = self._forward.get(max(capture.tapes & self._forward.keys(), default=-1))
        if step is None or record is None:
            return original(op, attrs, *rest)
        # TensorFlow has just made zeros for inputs without a tangent. It caches them, so a rerun must not expect them.
        for filler in capture.log.steps[step.position + 1 :]:
            if filler.inputs and filler.derivative_of is None:
                filler.derivative_of = step
        try:
            with capture.setting(during=record, derivative_of=step, stack=step.stack):
                return original(op, attrs, *rest)
        except Exception as error:
            kind, hint = classify_backward(op, error)
            kind = FailureKind.NO_FORWARD_RULE if kind is FailureKind.NO_RULE else kind
            capture.log.raised.append(Raised(kind, error, step, hint))
            raise

    def _jvp(self, original: Any, accumulator: Any, primals: Any, *args: Any, **kwargs: Any) -> Any:
        capture = self._capture
        record = self._forward.get(self.record_of(accumulator).number) if id(accumulator) in self._known else None
        if not capture.sees_ops or record is None:
            return original(accumulator, primals, *args, **kwargs)
        zeros = wants_zeros(args[0] if args else kwargs.get("unconnected_gradients"))
        if not record.roots:
            capture.log.passes.append(record)
        record.stack = capture.here()
        record.end = len(capture.log.steps)

        def fetch(primal: TfTensor) -> Any:
            if type(primal) is not internals.EagerTensor:
                return original(accumulator, primal, *args, **kwargs)
            root = capture.value_of(primal, record.stack)
            # Zeros for a missing tangent belong to the pass as well.
            with capture.setting(during=record, derivative_of=root.step):
                tangent = original(accumulator, primal, *args, **kwargs)
            if self.has_toggles and record.tape in root.step.tapes:
                with self.others_paused():
                    tangent = toggled_tangent(capture, self._observer, self.replayer, record, root, self._given[record])
                if tangent is None and zeros:
                    with capture.setting(during=record, derivative_of=root.step):
                        tangent = tf.zeros_like(primal)
            record.roots.append(root)
            record.results.append(None if tangent is None else capture.value_of(tangent, record.stack))
            return tangent

        tangents = tf.nest.map_structure(fetch, primals)
        self._end(record)
        return tangents

    def unwatched(self, record: TfPass, seen: TfGradients) -> list[TfHolder]:
        """List the sources that the pass's tape did not follow."""
        tape = self.records[record.tape]
        if record.tape == OWN_TAPE and record.by_user:
            return []
        explicit = {internals.tensor_id(tensor) for _, tensor in tape.watched}
        return [
            holder
            for holder in record.sources
            if internals.tensor_id(source_of(holder)) not in explicit
            and not (holder.is_variable and tape.watches_variables and holder.live.trainable)
            and seen.of_sources.get(holder) is None
            and (holder.is_variable or (record.by_user and not self._was_recorded(holder.versions[0], record.tape)))
        ]

    def _was_recorded(self, value: TfValue, tape: int) -> bool:
        """Say whether the tape had a reason to follow this intermediate tensor."""
        return tape in value.step.tapes and value.derived


def _copies_of(source: Any) -> list[Any]:
    return internals.all_copies(source) if isinstance(source, tf.Variable) else [source]


def wants_zeros(unconnected: object) -> bool:
    return unconnected in (tf.UnconnectedGradients.ZERO, "zero")
