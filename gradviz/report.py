"""The report: the public face of a trace and its diagnosis."""

from __future__ import annotations

import os
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, ClassVar

from gradviz.diagnose import diagnose
from gradviz.diagnose.comparison import Outcome, compare
from gradviz.diagnose.policy import Policy
from gradviz.diagnose.results import Diagnosis, Finding, Parameter
from gradviz.diagnose.why import explain
from gradviz.errors import WrongStateError, WrongTypeError, WrongValueError
from gradviz.fixing import Workspace, with_patches
from gradviz.fixing.toggle_edits import patch_like
from gradviz.gc_pause import rare_collections
from gradviz.record.cpython import interrupts
from gradviz.record.overseer import unwatched
from gradviz.record.trying.trial import try_patches
from gradviz.render.text import render_text
from gradviz.trace.merging import chained, merged
from gradviz.trace.model import Toggles, Trace
from gradviz.trace.patch import Patch
from gradviz.trace.source import Source
from gradviz.trace.toggles import every_run, moved_to, why_not_release, why_not_stop

if TYPE_CHECKING:
    import graphviz

    from gradviz.record.recording import Recording

# Notebooks keep every output alive, so only this many checks keep their tensors. Reruns share their check's.
KEPT_CHECKS = 3
KEPT_FIXES = 2  # of each check. An older one is run again if a toggle needs its tensors.
_CLOSED = "This report was closed, which freed its tensors: run the check again to toggle."
_TOO_OLD = f"Only the newest {KEPT_CHECKS} checks keep their tensors, and this one is older: run it again to toggle."
_LOADED = "A report that was loaded from a file, or copied, holds no tensors: run the check again to toggle."


@dataclass(frozen=True, slots=True)
class Node:
    """An op, or a leaf such as a parameter or an input. `inputs` are the ids of other nodes."""

    id: str
    op: str
    scope: str
    source: Source | None
    inputs: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class Pass:
    """One backward pass: its loss, the line that started it, and each parameter's gradient in it."""

    loss: float | None
    source: Source | None
    parameters: Mapping[str, Parameter]


@dataclass(frozen=True, slots=True)
class Fixes:
    """What `%gradfix` needs of a report, without its tensors."""

    findings: Sequence[Finding]
    patches: Mapping[int, Patch]  # by the finding's position


class _Tensors:
    """The live recording that a check and its reruns share. Making one frees those of the oldest checks."""

    newest: deque[weakref.ref[_Tensors]] = deque()  # noqa: RUF012

    def __init__(self, recording: Recording) -> None:
        self.recording: Recording | None = recording
        self._patched: dict[tuple[Patch, ...], Recording] = {}  # of the newest fixes, the newest last
        self.open_reports: weakref.WeakSet[Report] = weakref.WeakSet()
        alive = [tensors for ref in self.newest if (tensors := ref()) and tensors.recording] + [self]
        for old in alive[:-KEPT_CHECKS]:
            old.free()
        _Tensors.newest = deque(map(weakref.ref, alive[-KEPT_CHECKS:]))

    def recording_with(self, patches: tuple[Patch, ...]) -> Recording:
        """Give the recording of the code with these patches. That runs the code, unless it is one of the newest."""
        assert self.recording is not None
        if not patches:
            return self.recording
        kept = self._patched.pop(patches, None)
        self._patched[patches] = kept or try_patches(self.recording, patches)
        for old in list(self._patched)[:-KEPT_FIXES]:
            for report in self.open_reports:
                if report._applied == old:
                    report._shrink()
            self._patched.pop(old).close()
        return self._patched[patches]

    def free(self) -> None:
        for report in self.open_reports:
            report._shrink()
        while self._patched:
            self._patched.popitem()[1].close()
        if self.recording is not None:
            self.recording.close()
            self.recording = None


class Report:
    """The result of a check. Printed, it lists the findings; in a notebook it displays as the widget."""

    _last: ClassVar[Fixes | None] = None  # of the code as written, from the report that was made or displayed last

    def __init__(
        self,
        trace: Trace,
        diagnosis: Diagnosis,
        policy: Policy | None = None,
        tensors: _Tensors | None = None,
        patches: Mapping[int, Patch] | None = None,
        applied: tuple[Patch, ...] = (),
    ) -> None:
        self._trace = trace
        self._diagnosis = diagnosis
        self._policy = policy or Policy()
        self._tensors = tensors
        self._patches = patches or {}  # by the finding's position
        self._applied = applied  # the patches that the code ran with, one for each file
        self._outcome: Outcome | None = None  # of a fix, against the report that it was tried on
        self._closed = False
        if tensors is not None:
            tensors.open_reports.add(self)

    @classmethod
    def _of(cls, recording: Recording, policy: Policy) -> Report:
        diagnosis, patches = _diagnosed(recording.trace, policy, recording)
        Report._last = Fixes(diagnosis.findings, patches)
        return cls(recording.trace, diagnosis, policy, _Tensors(recording), patches)

    def _diagnose_again(self) -> None:
        """Take in a fact that was added to the trace of a new check."""
        assert self._tensors is not None and self._tensors.recording is not None
        self._diagnosis, self._patches = _diagnosed(self._trace, self._policy, self._tensors.recording)

    def _patch_for(self, finding: Finding) -> Patch | None:
        """Give the edit behind a finding's `patch`. A loaded report has only the diffs."""
        return self._patches.get(self._diagnosis.findings.index(finding))

    @property
    def ok(self) -> bool:
        """Whether a gradient was followed to the end of the run, with no error, warning, exception or NaN loss."""
        return self._diagnosis.ok

    @property
    def findings(self) -> list[Finding]:
        """Errors, then warnings, then notes; the most important first."""
        return list(self._diagnosis.findings)

    @property
    def parameters(self) -> dict[str, Parameter]:
        """Each parameter's gradient over all passes: non-finite if it was in any, else the best that it reached."""
        return dict(self._diagnosis.parameters)

    @cached_property
    def nodes(self) -> Mapping[str, Node]:
        """Every op and leaf by id, in execution order."""
        trace = self._trace
        nodes = {}
        for node in trace.nodes:
            inputs = tuple(trace.producer(tensor).id for tensor in node.inputs)
            nodes[node.id] = Node(node.id, node.op, node.scope.path if node.scope else "", node.stack.source, inputs)
        return MappingProxyType(nodes)

    @property
    def passes(self) -> list[Pass]:
        """The backward passes, each with its own loss and gradients."""
        pairs = zip(self._trace.passes, self._diagnosis.by_pass, strict=True)
        return [Pass(backward.loss, backward.stack.source, dict(parameters)) for backward, parameters in pairs]

    @property
    def loss(self) -> float | None:
        """The last pass's loss."""
        return self._trace.passes[-1].loss if self._trace.passes else None

    @property
    def exception(self) -> str | None:
        """The first exception in the code, its differentiation or its compiled run, as "Type: message"."""
        # Beside `ok`, it can only be gradviz's own pass that raised, for a gradient whose lack is intended.
        return None if self.ok else self._trace.exception

    @property
    def unchecked(self) -> list[str]:
        """Sentences on what the check could not look at."""
        return list(self._diagnosis.unchecked)

    def why(self, parameter: str) -> str:
        """Describe the path from this parameter to the loss, and what happens to the gradient on it."""
        return explain(self._trace, self._diagnosis, parameter)

    def rerun(self, stop: Iterable[str] = (), release: Iterable[str] = (), fix: Iterable[Finding] = ()) -> Report:
        """Make a new report on the same batch and random draws, with stops put or lifted, or with patches applied.

        `stop` and `release` take node ids, and `fix` takes findings that have a `patch`. They add to this report's
        own changes. A stop in the code is lifted each time that it ran, as if it were deleted, and the node of a `leak`
        stands for every stop that it takes to end it. This report, and every file and cell, stays as it is.
        """
        stops, releases, findings = _node_ids(stop, "stop"), _node_ids(release, "release"), _findings(fix)
        if findings:
            return (self.rerun(stops, releases) if stops or releases else self)._with_fixes(findings, of=self)
        if both := stops & releases:
            raise WrongValueError(f"{min(both)} is in both stop and release: name it in one of them.")
        leaks = (finding for finding in self._diagnosis.findings if finding.node in stops)
        stops |= {self._trace.nodes[index].id for finding in leaks for index in finding._stops} - releases
        by_id = {node.id: node for node in self._trace.nodes}
        for ids, why_not in ((stops, why_not_stop), (releases, why_not_release)):
            for node_id in sorted(ids):
                if node_id not in by_id:
                    raise WrongValueError(f"There is no node {node_id!r}: take an id from report.nodes or a finding.")
                if reason := why_not(self._trace, by_id[node_id]):
                    raise WrongValueError(reason)
        old = self._trace.toggles

        def each_time(ids: frozenset[str]) -> frozenset[str]:
            return frozenset(node.id for node in every_run(self._trace, [by_id[node_id] for node_id in ids]))

        # Undoing a toggle gives back the code as written.
        new_stops = (old.stop - releases) | (stops - old.release)
        new_releases = (old.release - each_time(stops & old.release)) | (each_time(releases - old.stop) - stops)
        return self._with_toggles(Toggles(new_stops, new_releases, old.through - stops))

    def _with_toggles(self, toggles: Toggles) -> Report:
        """Rerun with exactly these toggles, counted from the code as written."""
        if reason := self._why_no_rerun():
            raise WrongStateError(reason)
        assert self._tensors is not None and self._tensors.recording is not None
        with interrupts.Careful(), unwatched(), rare_collections():
            recording = self._tensors.recording_with(self._applied)
            return self._what_if(recording.rerun(toggles), recording, self._applied)

    def _with_fixes(self, findings: Sequence[Finding], of: Report | None = None) -> Report:
        """Rerun with the patches of these findings, and this report's toggles. They are findings `of` that report."""
        if reason := self._why_no_fix():
            raise WrongStateError(reason)
        assert self._tensors is not None
        of = of or self
        applied = chained(self._applied, merged(map(of._patch_to_try, findings)))
        with interrupts.Careful(), unwatched(), rare_collections():
            recording = self._tensors.recording_with(applied)
            trace = recording.trace
            if toggles := moved_to(trace, self._trace):
                trace = recording.rerun(toggles)
            fixed = self._what_if(trace, recording, applied)
        fixed._outcome = compare((of._trace, of._diagnosis), (fixed._trace, fixed._diagnosis), findings)
        return fixed

    def _what_if(self, trace: Trace, recording: Recording, applied: tuple[Patch, ...]) -> Report:
        trace.incident = self._trace.incident
        diagnosis, patches = _diagnosed(trace, self._policy, recording, applied)
        report = Report(trace, diagnosis, self._policy, self._tensors, patches, applied)
        if trace.tensors is not recording.trace.tensors:  # the code ran again, and only the diagnosis needs its values
            report._shrink()
        return report

    def _patch_to_try(self, finding: Finding) -> Patch:
        if finding not in self._diagnosis.findings:
            raise WrongValueError("fix names a finding of another report: take it from this report's `findings`.")
        if (patch := self._patch_for(finding)) is None:
            raise WrongValueError(
                f"The {finding.kind} finding has no patch, since no edit is certain: follow its `fix`, and check again."
            )
        return patch

    def _patch_like(self, toggles: Toggles) -> Patch | None:
        """Give the edit of the code that does what these toggles do, if one is certain."""
        if self._tensors is None or (recording := self._tensors.recording) is None:
            return None
        return patch_like(toggles, self._trace, Workspace(recording.sources, recording.has_changed, self._applied))

    def _why_no_fix(self) -> str | None:
        """Give the reason why no patch can be tried, if there is one."""
        if self._tensors is None:
            return _LOADED
        if self._closed:
            return _CLOSED
        if self._tensors.recording is None:
            return _TOO_OLD
        return None

    def _why_no_rerun(self) -> str | None:
        """Give the reason why no toggle can be tried, if there is one."""
        if reason := self._why_no_fix():
            return reason
        if not self._trace.passes and self._trace.failure is None and not self._trace.cut_off:
            return "No gradient was followed, so there is nothing to toggle: see `unchecked` for the reason."
        if not self._trace.passes:
            return "The code ended before any gradient was taken: fix that first, then toggle."
        return None

    def assert_ok(self) -> None:
        """Raise AssertionError, with the text report, unless `ok`."""
        if not self.ok:
            raise AssertionError(str(self))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the report as .svg, .html, .json or .dot, by the extension."""
        from gradviz.render.export.saving import save

        save(self._trace, self._diagnosis, path)

    def to_svg(self) -> str:
        """Draw the picture, with verdict, findings and legend, as a self-contained SVG document."""
        from gradviz.render.export.formats import to_svg

        return to_svg(self._trace, self._diagnosis)

    def to_graphviz(self) -> graphviz.Digraph:
        """Give the folded graph, for laying out and styling with the `graphviz` package."""
        from gradviz.render.export.formats import to_graphviz

        return to_graphviz(self._trace, self._diagnosis)

    def close(self) -> None:
        """Free the tensors kept for reruns. Those shared with other reports go when the last of them closes."""
        self._closed = True
        if self._tensors is not None:
            self._shrink()
            self._tensors.open_reports.discard(self)
            if not self._tensors.open_reports:
                self._tensors.free()

    def _shrink(self) -> None:
        """Let go of each large array that the statistics refer to."""
        for tensor in self._trace.tensors:
            if tensor.value is not None:
                tensor.value.shrink()

    def __str__(self) -> str:
        return render_text(self._trace, self._diagnosis, self._outcome)

    def __repr__(self) -> str:
        return f"<gradviz.Report: {self._diagnosis.verdict}>"

    def __reduce__(self) -> tuple[Callable[[bytes], Report], tuple[bytes]]:
        """Pickle as JSON, without the live tensors, so that a report or a `BadStep` can leave a worker process."""
        from gradviz.render.export.json_report import to_json

        return _unpickled, (to_json(self._trace, self._diagnosis).encode(),)

    def _ipython_display_(self, **_: Any) -> None:
        from gradviz.widget.display import show

        if self._tensors is not None and not self._applied and not self._trace.toggles:
            Report._last = Fixes(self._diagnosis.findings, self._patches)
        show(self)

    def _display_(self) -> object:
        """Give what marimo shows for the report."""
        from gradviz.widget.display import for_marimo

        return for_marimo(self)


def _diagnosed(
    trace: Trace, policy: Policy, recording: Recording, applied: Sequence[Patch] = ()
) -> tuple[Diagnosis, dict[int, Patch]]:
    """Diagnose one of the recording's traces, and give each finding its patch."""
    return with_patches(trace, diagnose(trace, policy), Workspace(recording.sources, recording.has_changed, applied))


def _unpickled(document: bytes) -> Report:
    from gradviz.render.export.json_report import from_json

    return Report(*from_json(document, "The pickled report"))


def _node_ids(ids: Iterable[str], argument: str) -> frozenset[str]:
    listed = [ids] if isinstance(ids, str) or not isinstance(ids, Iterable) else list(ids)
    if not all(isinstance(node_id, str) for node_id in listed):
        raise WrongTypeError(f"{argument} takes a list of node ids: pass the keys of report.nodes, or finding.node.")
    return frozenset(listed)


def _findings(given: Iterable[Finding]) -> list[Finding]:
    listed = list(given) if isinstance(given, Iterable) else [given]
    if not all(isinstance(finding, Finding) for finding in listed):
        raise WrongTypeError("fix takes a list of findings: pass, for example, fix=[report.findings[0]].")
    return listed
