"""Several processes: they stop together, and all show the report of the one where the fault began."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from gradviz.diagnose import diagnose
from gradviz.diagnose.results import NONFINITE_KINDS, Kind
from gradviz.record.backend import Team
from gradviz.record.workers import OtherWorkerError
from gradviz.render.export.json_report import from_json, to_json
from gradviz.report import Report
from gradviz.trace.roles import Role
from gradviz.watching.replay import begins_at, first_fault

# How sure a worker is that the fault began with it.
_HEALTHY, _RECEIVED_IT, _SHOWS_UPDATE, _SAW_IT, _SHOWS_ORIGIN = range(5)


def anyone_is_bad(team: Team | None, is_bad: bool) -> bool:
    """Say whether this training step went bad on any worker. Every worker must ask."""
    return is_bad if team is None else bool(team.gather(np.array([is_bad], np.int32)).any())


def report_of_origin(team: Team, own: Report) -> Report:
    """Agree on the worker where the fault began, and give that worker's report to all."""
    claims = team.gather(np.array([_claim(own)], np.int32))[:, 0]
    origin = int(claims.argmax())
    text = b""
    if team.rank == origin:
        _name_workers(
            own, origin, [int(rank) for rank in np.flatnonzero(claims == claims[origin])], int(claims[origin])
        )
        text = to_json(own._trace, own._diagnosis).encode()
    text = _broadcast(team, origin, text)
    return own if team.rank == origin else Report(*from_json(text, f"The report of worker {origin}"))


def _claim(report: Report) -> int:
    """Rank how sure this worker is that the fault began with it."""
    incident = report._trace.incident
    if (finding := first_fault(report)) is None:
        return _SAW_IT if incident and incident.fault else _HEALTHY
    if finding.kind is Kind.STEP_SIZE:  # its update may have applied another worker's NaN
        return _SHOWS_UPDATE
    was_stopped = finding.kind not in NONFINITE_KINDS and (report.exception or "").startswith(OtherWorkerError.__name__)
    return _RECEIVED_IT if was_stopped or begins_at(report, Role.EXCHANGE) else _SHOWS_ORIGIN


def _name_workers(report: Report, origin: int, equals: list[int], claim: int) -> None:
    """Write into the report which worker the fault began on.

    None is named if several saw the fault and no replay shows its origin: any may have got it from another.
    """
    trace = report._trace
    assert trace.incident is not None
    if claim in (_SHOWS_UPDATE, _SHOWS_ORIGIN) or len(equals) == 1:
        worker = ", ".join(filter(None, [f"worker {origin}", trace.incident.worker]))
        if others := ", ".join(map(str, equals[1:])):
            trace.unchecked.append(f"The fault also began on worker {others}, which this report does not show.")
    else:
        worker = ""
        trace.unchecked.append("No worker's replay shows where the fault began, so none is named.")
    trace.incident = replace(trace.incident, worker=worker, fault=trace.incident.fault or "a value was NaN or Inf")
    report._diagnosis = diagnose(trace, report._policy)


def _broadcast(team: Team, origin: int, text: bytes) -> bytes:
    """Send one worker's bytes to all, packed into the integers that `gather` can carry."""
    length = int(team.gather(np.array([len(text)], np.int32))[origin, 0])
    words = np.frombuffer(text.ljust(length + -length % 4), np.int32)
    return bytes(team.gather(words.copy())[origin].tobytes()[:length])
