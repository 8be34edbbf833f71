"""A run that lets its tensors go reports what one that keeps them does."""

import numpy as np
import pytest
from contract.programs import WIDTH, Program
from support.cases import alarms
from support.lean import turn_lean

import gradviz
from gradviz.record.keeping import keeper


def kept_and_lean(monkeypatch, check):
    kept = check()
    turn_lean(monkeypatch)
    monkeypatch.setattr(keeper, "WAITING", 0)
    return kept, check()


def told(report):
    return [(finding.kind, finding.source.line, finding.message, finding.parameters) for finding in alarms(report)]


FAULTS = {
    "healthy": lambda w: "h",
    "stop": lambda w: w.stop("h"),
    "round": lambda w: w.round("h"),
    "dead": lambda w: w.relu("h - 2.0"),
    "nan": lambda w: w.log("h"),
    "infinite slope": lambda w: w.sqrt("h - h"),
}


def program_with(dialect, w, middle):
    return Program(dialect, ["h = " + w.tanh("x @ p['a']"), f"h = {middle}", "return " + w.mean(w.sin("h @ p['b']"))])


@pytest.mark.parametrize("fault", FAULTS)
def test_findings_and_gradients_stay(dialect, w, monkeypatch, fault):
    program = program_with(dialect, w, FAULTS[fault](w))
    kept, lean = kept_and_lean(monkeypatch, program.check)
    assert told(lean) == told(kept) and lean.ok == (fault == "healthy")
    program.assert_matches(lean)


def test_a_toggle_gives_what_edited_code_gives(dialect, w, monkeypatch):
    turn_lean(monkeypatch)
    report = program_with(dialect, w, w.stop("h")).check()
    program_with(dialect, w, "h").assert_matches(report.rerun(release=[alarms(report)[0].node]))


def test_verify_still_catches_a_wrong_rule(dialect, w, monkeypatch):
    turn_lean(monkeypatch)
    lines = ["h = custom(" + w.tanh("x @ p['a']") + ")", "return " + w.mean("h @ p['b']")]
    report = Program(dialect, lines, header=dialect.CUSTOM_RULE.format("upstream * x")).check(verify=True)
    assert [finding.kind for finding in alarms(report)] == ["wrong_gradient"]


def test_a_nan_in_the_40th_pass_is_located_with_its_evidence(dialect, w, monkeypatch):
    if not hasattr(dialect, "descent"):
        pytest.skip(dialect.WHY_NO_WATCH)
    program = Program(dialect, ["h = " + w.log("x * p['a'] * p['a']"), "return " + w.mean(w.sin("h @ p['b']"))])
    arrays = np.random.default_rng(0).uniform(1, 2, (42, WIDTH, WIDTH)).astype(np.float32)
    arrays[39, 2, 1] = -1
    step = dialect.descent(program.loss, program.parameters, 1e-3)

    def train():
        for array in arrays:
            step(dialect.constant(array))

    kept, lean = kept_and_lean(monkeypatch, lambda: gradviz.check(train, steps=42))
    assert told(lean) == told(kept)
    assert (alarms(lean)[0].kind, program.position(alarms(lean)[0].source)) == ("nonfinite_forward", 0)
    assert "1 of 16" in alarms(lean)[0].message
