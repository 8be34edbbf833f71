"""Running the checked code under the recorders of all frameworks, and again under toggles."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing, redirect_stdout
from dataclasses import replace
from functools import partial
from io import StringIO

from gradviz.errors import UsageError, WrongTypeError, WrongValueError
from gradviz.record import FRAMEWORKS
from gradviz.record.backend import Backend, Recorder
from gradviz.record.cpython.imports import once_imported
from gradviz.record.edits import Edits
from gradviz.record.failures import describe
from gradviz.record.finish import Finished, add_passes, compare, finish
from gradviz.record.keeping.recall import Gone
from gradviz.record.rehearsal.state import TRAINED_ELSEWHERE, Rehearsal
from gradviz.record.request import Options, Target
from gradviz.record.run import Run, exclusive
from gradviz.record.source.changes import has_changed
from gradviz.record.source.wiring import Library, noting
from gradviz.record.spread import find_spread, moved_spread
from gradviz.record.versions import note_if_newer
from gradviz.trace.model import Comparison, Failure, FailureKind, Toggles, Trace, Work
from gradviz.trace.roles import Role
from gradviz.trace.storage.journal import Journal

_NOT_REPEATED = (
    "The code {why}, so the toggles were applied to the recorded values: "
    "their effect on later steps and on inner gradients was not checked."
)
_NOT_RECALLED = (
    "Some tensors were let go to save memory and could not be computed again, so what reaches a cut in their pass, "
    "and which examples its outputs depend on, may not have been checked."
)
_NOT_COMPARED = "A rerun does not repeat the comparisons with compiled code or finite differences."


class Recording:
    """A run's trace, with the live tensors that toggles need. Making one runs the code."""

    trace: Trace

    def __init__(
        self,
        run: Run,
        backend_of: Callable[[str], Backend],
        libraries: Sequence[Library],
        earlier: Recording | None = None,
    ) -> None:
        """With `earlier`, the run starts from the state that that one started from."""
        self.run = run
        self.backend_of = backend_of
        self._libraries = libraries
        self._framework = ""  # the import name of the one that the run had most to do with
        self._finished: Finished | None = None  # stays None if the code ended before it reached any framework
        try:
            self._record(earlier)
        except Gone:
            if not self._record_with_all_anchors(earlier):
                raise

    def _record_with_all_anchors(self, earlier: Recording | None) -> bool:
        """Run the code once more, since gradviz's own pass needs data that was let go. Say whether it ran as well.

        Until the code has returned, a loss over many batches looks like an evaluation.
        """
        self.run = _run_like(self.run, keeps_anchors=True)
        with redirect_stdout(StringIO()):
            self._record(earlier)
        return self.trace.failure is None or bool(self.trace.passes)

    def _record(self, earlier: Recording | None) -> None:
        run = self.run
        with ExitStack() as undo:
            recorders = (earlier or self).start(undo, run, Edits() if earlier else None)
            result, error = run.call_target()
            self._finish(recorders, result, error)
            run.rehearsal.parameter_shapes = {weight.shape for weight in self.trace.weights.values()}
        if self._finished is not None and self.trace.shortage is None:
            self.trace.spread = find_spread(self._finished)
        if self._finished is not None:
            self.trace.unchecked += [_NOT_RECALLED] if self._finished.answers.keeper.recall.has_refused else []
            self._finished.answers.leave_device()
        run.shortages.explain(self.trace)
        self.trace.unchecked += run.rehearsal.notes

    @property
    def sources(self) -> Mapping[str, Sequence[str]]:
        """The lines of each of the user's files and cells that the run met."""
        return self.run.stacks.lines

    @property
    def needs_other_workers(self) -> bool:
        """Whether the code would wait for other processes if this one ran it again."""
        return self._finished is not None and self._finished.answers.needs_other_workers()

    def has_changed(self, file: str) -> bool:
        """Say whether a file's `sources` are not the code that ran, as after an edit since its import."""
        return has_changed(self.sources[file], self.run.stacks.codes_from(file))

    def rerun(self, toggles: Toggles) -> Trace:
        """Give the trace of the same batch and draws under these toggles, counted from the code as written.

        It differentiates the recorded values again, unless only running the code again shows every effect.
        """
        if (finished := self._finished) is None:
            return self.trace
        answers, edits = finished.answers, Edits.of(toggles, self.trace)
        limits = answers.limits_of(toggles, finished.steps, finished.records)
        trace = None
        if (needs_code := answers.needs_code(self.trace)) or answers.keeper.is_lean:
            can_repeat = answers.rerecorder(edits) is not None
            trace = self._by_running_again(edits) if can_repeat else None
            if trace is None and needs_code:
                why = "did not run the same way a second time" if can_repeat else "cannot be run again with toggles"
                limits.insert(0, _NOT_REPEATED.format(why=why))
        trace = trace or _on_recorded_values(finished, edits)
        if answers.has_compiled_calls() or self.run.options.verify:
            limits.append(_NOT_COMPARED)
        trace.unchecked += [*limits, *trace.fix_caveats]
        self.run.shortages.explain(trace)
        return trace

    def with_target(self, target: Target, options: Options) -> Recording:
        """Record other code from the state that this run started from, with its output hidden."""
        run = Run(target, replace(options, journal=None))
        run.stacks.inherit_caller(self.run.stacks)
        with redirect_stdout(StringIO()):
            return Recording(run, self.backend_of, self._libraries, earlier=self)

    def close(self) -> None:
        """Free the tensors."""
        if self._finished is not None:
            self._finished.answers.close()

    def start(self, undo: ExitStack, run: Run, edits: Edits | None = None) -> dict[str, Recorder]:
        """Begin a rehearsal, and hook each framework. One that the code imports later joins the dict then.

        With edits, which may be empty, the run starts from the state that this recording's run started from.
        """
        undo.enter_context(exclusive())
        undo.enter_context(run.target.around())
        if run.options.journal is not None:
            run.journal = undo.enter_context(closing(Journal(run.options.journal)))
        run.rehearsal = Rehearsal(run.target.roots or (run.target.call,), run.halt)
        _enter(undo, run.rehearsal)
        undo.enter_context(noting(self._libraries))
        recorders: dict[str, Recorder] = {}

        repeat = self._finished.answers.rerecorder(edits) if self._finished and edits is not None else None

        def hook(name: str) -> None:
            recorder = repeat(run) if repeat and name == self._framework else self.backend_of(name).make_recorder(run)
            _enter(undo, recorder)
            recorders[name] = recorder

        for name in FRAMEWORKS:
            undo.enter_context(once_imported(name, partial(hook, name)))
        if edits is not None:
            run.rehearsal.go_back_to(self.run.rehearsal)
        return recorders

    def _finish(self, recorders: dict[str, Recorder], result: object, error: BaseException | None) -> None:
        interests = {name: recorder.interest(result) for name, recorder in recorders.items()}
        if any(map(any, interests.values())):
            self._framework = max(interests, key=interests.__getitem__)
            if note := note_if_newer(self._framework):
                self.run.note_unchecked(note)
            answers, shortages = recorders[self._framework].stop(result, error), self.run.shortages
            with shortages.making_room(answers.keeper):
                self._finished = finish(answers, Edits())
                self.trace = self._finished.trace
                shortages.explain(self.trace)
                if self.trace.shortage is None:
                    with shortages.surviving(Work.COMPARING):
                        compare(self._finished)
        else:
            self.trace = _without_framework(self.run, result, error)

    def _by_running_again(self, edits: Edits) -> Trace | None:
        """Run the code from the state that it first had. None if it saw other data all the same."""
        first = self.run
        run = _run_like(first, first.keeps_anchors)
        try:
            with redirect_stdout(StringIO()), ExitStack() as undo:
                recorders = self.start(undo, run, edits)
                again = finish(recorders[self._framework].stop(*run.call_target()), edits)
                run.rehearsal.parameter_shapes = first.rehearsal.parameter_shapes
        except UsageError:
            return None
        trace = again.trace
        trace.fixes, trace.fix_caveats = self.trace.fixes, self.trace.fix_caveats
        trace.spread = moved_spread(self.trace, trace)
        trace.unchecked += run.rehearsal.notes
        again.answers.close()
        return trace if trace.passes and _starts_alike(self.trace, trace) else None


def _run_like(first: Run, keeps_anchors: bool) -> Run:
    """Prepare another run of the same code."""
    target = replace(first.target, call=first.target.call_again or first.target.call)
    run = Run(target, replace(first.options, journal=None), keeps_anchors=keeps_anchors)
    run.stacks.inherit_caller(first.stacks)
    return run


def _enter(undo: ExitStack, context: Recorder | Rehearsal) -> None:
    """Enter a context whose exit is due even if entering fails, since half of its patches may be in place by then."""
    undo.push(context.__exit__)
    context.__enter__()


def _without_framework(run: Run, result: object, error: BaseException | None) -> Trace:
    """Give the trace of code that raised, or was stopped, before its first op. For any other, raise for misuse."""
    trace = Trace("Python", unchecked=run.unchecked)
    if error is not None:
        trace.failure = Failure(FailureKind.CODE, describe(error), stack=run.stacks.of_traceback(error.__traceback__))
    if error is not None or run.was_halted:
        return trace
    if TRAINED_ELSEWHERE in run.rehearsal.notes:
        raise WrongValueError(f"{TRAINED_ELSEWHERE} Run the training in the thread that calls the check.")
    if callable(result):
        raise WrongTypeError("The code ends in a function and does not run it: call it, as in step(batch).")
    raise WrongValueError(
        f"The code ran no op of a supported framework ({', '.join(FRAMEWORKS.values())}): "
        "put the code that computes the loss under the check."
    )


def _on_recorded_values(finished: Finished, edits: Edits) -> Trace:
    """Give the same forward graph new passes, under the edits."""
    first, answers = finished.trace, finished.answers
    # An optimizer skips a parameter without a gradient, and would not once a toggle has given it one.
    skipped = [name for each in first.passes for name in each.requested if each.gradients.get(name) is None]
    trace = replace(
        first,
        passes=[],
        updates=[replace(each, parameters=(*each.parameters, *skipped)) for each in first.updates],
        changes={},  # the updates were made with other gradients
        toggles=edits.toggles,
        unchecked=list(finished.unchecked),
        disagreements=[each for each in first.disagreements if each.comparison is not Comparison.COMPILED],
    )
    with exclusive(), answers.replaying():
        add_passes(finished, trace, edits, as_run=False)
        trace.failure = answers.toggled_failure(first, trace)
    return trace


def _starts_alike(first: Trace, second: Trace) -> bool:
    """Say whether two runs had the same values before the first gradient, where no toggle can have changed them."""
    inner = next((node.index for node in first.nodes if node.derivative_of is not None), len(first.nodes))
    before = first.nodes[: min(inner, *(backward.end for backward in first.passes))]
    ops = [node for node in before if node.inputs and node.outputs and node.role is not Role.EXIT]
    others = {node.id: node for node in second.nodes if node.outputs}
    if ops and ops[-1].id not in others:
        return False
    pairs = ((node.outputs[0], others[node.id].outputs[0]) for node in ops if node.id in others)
    values = ((first.tensors[ours].value, second.tensors[theirs].value) for ours, theirs in pairs)
    return all(
        math.isclose(old.norm, new.norm, rel_tol=1e-3, abs_tol=1e-5) or not old.is_finite
        for old, new in values
        if old is not None and new is not None
    )
