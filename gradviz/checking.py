"""`check`: its arguments, and the way from a target to a report."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from gradviz.backends import backend_of, imported_backends
from gradviz.backends.allocators import imported_allocators
from gradviz.backends.wiring import LIBRARIES
from gradviz.diagnose import diagnose
from gradviz.diagnose.policy import Policy, matches
from gradviz.diagnose.results import Kind
from gradviz.errors import WrongTypeError, WrongValueError
from gradviz.gc_pause import rare_collections
from gradviz.listing import first_few
from gradviz.record.cpython import interrupts
from gradviz.record.cpython.garbage import collect_now
from gradviz.record.overseer import unwatched
from gradviz.record.recording import Recording
from gradviz.record.request import USER_OPTIONS, Change, Options, Target
from gradviz.record.run import Run
from gradviz.record.source.names import listed, names_seen_by
from gradviz.report import Report
from gradviz.trace.model import Incident, Work
from gradviz.widget.progress import progress_line

_MOST_LISTED = 6


def check(
    target: object,
    /,
    *args: object,
    wrt: object = None,
    ignore: str | Iterable[str] = (),
    allow: str | Iterable[str] = (),
    frozen: str | Iterable[str] = (),
    steps: int = 2,
    verify: bool = False,
    compiled: bool = True,
    inputs: Mapping[Any, object] | None = None,
    session: object = None,
    journal: str | os.PathLike[str] | None = None,
    max_ops: int = 1_000_000,
    **unknown: object,
) -> Report:
    """Run `target(*args)`, follow its gradients, and report where they are cut or turn NaN.

    The objects and the files that existed before are the same afterwards. If the target raises, the report holds the
    exception.

    Args:
        target: A callable that returns a loss or differentiates by itself, a compiled Keras model (with a batch
            in `args`), or a symbolic scalar.
        wrt: The parameters: a model, variable, tensor, list, or dict from names to these. By default, the trainable
            variables that the code read and those of every layer that it called.
        ignore: Globs of parameter names whose lack of gradient is intended. Their findings become notes.
        allow: Kinds of finding that become notes.
        frozen: Globs of parameter names that must not change. One that is trained is a `leak`.
        steps: A training loop stops after this many updates, whether it is yours or a trainer's.
        verify: Also compare derivatives with finite differences.
        compiled: Also run each compiled call as written, and compare.
        inputs: Values for a symbolic target's placeholders.
        session: The session that holds a symbolic target's variables.
        journal: A file that names the running op, in case the process dies. `gradviz.load` reads it.
        max_ops: The run is cut off after this many ops.
    """
    if unknown:
        raise WrongTypeError(
            f"check has no option {next(iter(unknown))!r}: use one of "
            f"{', '.join(option.name for option in USER_OPTIONS)}, and bind the target's own keyword arguments with "
            "a lambda."
        )
    options = Options(listed(wrt), ignore, allow, frozen, steps, verify, compiled, inputs, session, journal, max_ops)
    policy = _policy(options)
    with progress_line() as show:
        return _report(_target(target, args, options), replace(options, progress=show), policy)


def _target(target: object, args: tuple[object, ...], options: Options) -> Target:
    def changed(change: Change, options: Options) -> tuple[Target, Options]:
        new = {name: change.counterpart(getattr(options, name)) for name in ("wrt", "inputs", "session")}
        options = replace(options, **new)  # type: ignore[arg-type]
        return _target(change.counterpart(target), tuple(map(change.counterpart, args)), options), options

    call = next(filter(None, (backend.adapt(target, args, options) for backend in imported_backends())), None)
    if call is None and callable(target):
        call = partial(target, *args)
    if call is None:
        raise WrongTypeError(
            f"The target is a {type(target).__name__}, which cannot be called: pass a function that computes the loss, "
            "as in check(lambda: loss_fn(x, y))."
        )
    roots = (partial(target, *args),) if callable(target) else (target, args)
    return Target(call, names=partial(names_seen_by, target, args), roots=roots, changed=changed)


def check_target(target: Target, **keywords: Any) -> Report:
    """Check a cell or a script. The keywords are the fields of `Options`."""
    options = Options(**keywords)
    return _report(target, options, _policy(options))


def _report(target: Target, options: Options, policy: Policy) -> Report:
    with interrupts.Careful(), unwatched(), rare_collections():
        return report_of(Run(target, replace(options, allocators=imported_allocators)), policy)


def report_of(run: Run, policy: Policy, incident: Incident | None = None) -> Report:
    """Record and diagnose a run. If memory runs out, the report says so and keeps no tensors, so training can go on."""
    report = None
    with run.shortages.surviving(Work.BUILDING):
        report = _recorded_report(run, policy, incident)
    if report is None:
        trace = replace(run.shortages.without_graph(), incident=incident)
        trace.unchecked += run.rehearsal.notes if hasattr(run, "rehearsal") else []  # which may not have begun
        report = Report(trace, diagnose(trace, policy), policy)
    if report._trace.shortage is not None:
        report.close()
        collect_now()  # exceptions and their frames form cycles
    return report


def _recorded_report(run: Run, policy: Policy, incident: Incident | None) -> Report:
    recording = Recording(run, backend_of, LIBRARIES)
    recording.trace.incident = incident
    _require_frozen_to_match(recording, policy)
    run.progress.begin("Looking for faults")
    return Report._of(recording, policy)


def _require_frozen_to_match(recording: Recording, policy: Policy) -> None:
    """Refuse a glob that names nothing, since a tick would then say that it held. A run that broke off is excused."""
    trace = recording.trace
    if trace.exception is not None or trace.cut_off or not trace.weights:
        return
    for glob in policy.frozen:
        if not any(matches(name, glob) for name in trace.weights):
            recording.close()
            stem = glob.strip("*")
            if wider := next((w for w in (f"{stem}*", f"*{stem}*") if any(matches(n, w) for n in trace.weights)), None):
                remedy = f"did you mean {wider!r}?"
            else:
                remedy = f"use a glob for some of {first_few([repr(name) for name in trace.weights], _MOST_LISTED)}."
            among = "parameter" if recording.run.options.wrt is None else "parameter in wrt"
            raise WrongValueError(f"frozen names {glob!r}, which matches no {among}: {remedy}")


def _policy(options: Options) -> Policy:
    """Read from `ignore`, `allow` and `frozen` what the user intends."""
    kinds = _strings(options.allow, "allow", "kinds of finding")
    for kind in kinds:
        if kind not in list(Kind):
            raise WrongValueError(
                f"allow names {kind!r}, which is not a kind of finding: use one of {', '.join(Kind)}."
            )
    ignore = _strings(options.ignore, "ignore", "globs of parameter names")
    frozen = _strings(options.frozen, "frozen", "globs of parameter names")
    if "" in frozen:
        raise WrongValueError("frozen names an empty string: pass a glob of parameter names, such as 'encoder*'.")
    return Policy(ignore, frozenset(map(Kind, kinds)), frozen)


def _strings(given: object, name: str, what: str) -> tuple[str, ...]:
    """Read an option that takes one string or several."""
    items = tuple(given) if isinstance(given, list | tuple | set | frozenset) else (given,)
    if not all(isinstance(item, str) for item in items):
        raise WrongTypeError(f"{name} takes {what}: pass a string or a list of strings.")
    return items
