"""A run of the checked code with patches, from the state that the first run started from."""

from __future__ import annotations

import ast
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field, replace
from types import CodeType

from gradviz.errors import UsageError, WrongStateError
from gradviz.listing import first_few
from gradviz.record import FRAMEWORKS
from gradviz.record.cpython.imports import is_imported
from gradviz.record.cpython.recompiling import Witness
from gradviz.record.recording import Recording
from gradviz.record.rehearsal.objects.reach import Code
from gradviz.record.source.last_expression import keeping_shown
from gradviz.record.trying import rebuilding, sameness
from gradviz.record.trying.functions import PatchedCode
from gradviz.record.trying.loop_patches import body_in_place, changes_set_up
from gradviz.record.trying.rebuilding import Rebuilt
from gradviz.record.trying.set_up import SetUp, reach_of
from gradviz.record.trying.statements import history
from gradviz.record.trying.units import revisions_of, units_of
from gradviz.trace.merging import hunks_between, plain_lines
from gradviz.trace.patch import Patch
from gradviz.trace.source import Source, short_place

_BY_HAND = "make the edit and check again, or put the code that builds the model under the check."
_MOST_NAMES = 4


def try_patches(first: Recording, patches: Sequence[Patch]) -> Recording:
    """Record the code again, with one patch for each file. Raise if a patch cannot be brought to run."""
    if first.needs_other_workers:
        raise WrongStateError("One worker cannot run a sharded model: make the edit, and check again on all workers.")
    codes = [PatchedCode(unit) for patch in patches for unit in units_of(patch)]
    trial = _prepared(first, codes, ran_before=())
    recording = trial.record()
    # Only running the code tells whether a function is a part of it, or of the set-up before it.
    if idle := _idle_functions(codes, first, recording):
        recording.close()
        trial = _prepared(first, codes, ran_before=idle)
        if trial.rebuilt.values:
            recording = trial.record()
            if idle := _idle_functions(codes, first, recording):
                recording.close()
    for witness, place in idle.items():
        raise WrongStateError(
            f"The checked code does not call `{witness.name}` ({place}), and the call that came before the check "
            f"cannot be repeated: {_BY_HAND}"
        )
    trace = recording.trace
    trace.fixes = tuple(map(_place_of, patches))
    trace.fix_caveats = tuple(sameness.differences(first.trace, trace))
    trace.unchecked += [*trace.fix_caveats, *trial.notes()]
    return recording


@dataclass(slots=True)
class _Trial:
    """Patched code, and what was made anew with it. It is the `Change` that a target is told of."""

    first: Recording
    codes: Sequence[PatchedCode]
    rebuilt: Rebuilt = field(default_factory=Rebuilt)

    def record(self) -> Recording:
        target, options = self.first.run.target, self.first.run.options
        if target.changed is not None:
            target, options = target.changed(self, options)
        revisions = revisions_of([*self.rebuilt.units, *(code.unit for code in self.codes)])
        roots = (*(target.roots or (target.call,)), list(self.rebuilt.values.values()))
        return self.first.with_target(replace(target, roots=roots, around=self.applied, revisions=revisions), options)

    def notes(self) -> list[str]:
        if not (names := [f"`{name}`" for name in self.rebuilt.optimizers]):
            return []
        return [f"The optimizer in {first_few(names, _MOST_NAMES)} was made anew, without the state of the old one."]

    def recompiled(self, statements: CodeType, last: CodeType | None) -> tuple[CodeType, CodeType | None]:
        code = next((each for each in self.codes if each.unit.filename == statements.co_filename), None)
        if code is None:
            return statements, last
        body = code.tree.body
        if last is None or not isinstance(body[-1], ast.Expr):
            return code.compile(code.tree), None
        return code.compile(ast.Module(body[:-1], [])), code.compile(keeping_shown(body[-1].value))

    def counterpart(self, thing: object) -> object:
        return self.rebuilt.counterpart(thing)

    def bind_names(self) -> None:
        self.rebuilt.bind_names()

    @contextmanager
    def applied(self) -> Iterator[None]:
        target = self.first.run.target
        with target.around(), ExitStack() as undo:
            for code in self.codes:
                undo.enter_context(code.in_place())
                undo.enter_context(body_in_place(code, target))
            for name in filter(is_imported, FRAMEWORKS):
                undo.enter_context(self.first.backend_of(name).without_old_traces())
            undo.enter_context(self.rebuilt.in_place())
            yield


def _prepared(first: Recording, codes: Sequence[PatchedCode], ran_before: Collection[Witness]) -> _Trial:
    """Make anew whatever the patched statements, and the functions that ran before the check, have made for it."""
    target, trial = first.run.target, _Trial(first, codes)
    checked_file = next((root.code.co_filename for root in target.roots if isinstance(root, Code)), None)
    units = (code.unit for code in codes if code.unit.filename != checked_file)
    earlier = [unit for unit in units if changes_set_up(unit, target)]
    if not earlier and not ran_before:
        return trial
    with trial.applied(), target.as_before():
        checked = reach_of([*(target.roots or (target.call,)), first.run.options.wrt])
        statements = SetUp(history(codes, first.run.asked_at, checked_file), checked, ran_before).to_repeat()
        old = rebuilding.values_now(statements)
    for unit in earlier:
        if not any(each.is_patched and each.code.unit is unit for each in statements):
            raise WrongStateError(
                f"The patched line of {unit.revision.name} ran before the check, and what it did cannot be done "
                f"again: {_BY_HAND}"
            )
    if not statements:
        return trial
    with _Trial(first, ()).applied():
        unpatched = rebuilding.repeat(first, statements, old, is_patched=False)
    with trial.applied():
        patched = rebuilding.repeat(first, statements, old, is_patched=True)
    trial.rebuilt = rebuilding.standing_in(statements, old, unpatched, patched, checked)
    if not all(each.is_import for each in statements):
        _require_same(_Trial(first, (), rebuilding.standing_in(statements, old, unpatched, unpatched, checked)))
    return trial


def _require_same(control: _Trial) -> None:
    """Raise unless what was made anew without the patch behaves as the original, lest the patch get false credit."""
    try:
        with closing(control.record()) as recording:
            is_same = sameness.ends_alike(control.first.trace, recording.trace)
    except UsageError:
        is_same = False
    if not is_same:
        raise WrongStateError(
            "The patched line ran before the check. Running it again, with the lines that build on it, does not give "
            f"the model that was checked: {_BY_HAND}"
        )


def _idle_functions(codes: Sequence[PatchedCode], first: Recording, patched: Recording) -> dict[Witness, str]:
    """Give the place of each patched function that has not run, unless a new exception came first."""
    failure, first_failure = patched.trace.failure, first.trace.failure
    if failure is not None and (first_failure is None or failure.exception != first_failure.exception):
        return {}
    return {
        witness: short_place(Source(code.unit.revision.name, witness.line, ""))
        for code in codes
        for witness in code.witnesses
        if not witness.has_run
    }


def _place_of(patch: Patch) -> str:
    lines = [str(hunk.start + 1) for hunk in hunks_between(plain_lines(patch.before), plain_lines(patch.after))]
    file = short_place(Source(patch.file, 0, "")).removesuffix(", line 0")
    return f"{file}, line{'s' * (len(lines) > 1)} {', '.join(dict.fromkeys(lines))}"
