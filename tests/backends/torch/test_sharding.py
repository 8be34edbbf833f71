"""FSDP2 and DTensor, with real processes on loopback. The oracle is the unsharded model, and a run left alone."""

from pathlib import Path

import pytest
from support.workers import run_workers

WORKER = Path(__file__).with_name("sharded_worker.py")
TWO_WORKER_FORMS = "fsdp kept resharded reentrant mixed accumulating tensor sequence"
LINES = {
    "cut": ["stop_gradient", "x = x.detach()"],
    "forward": ["nonfinite_forward", "hidden = (hidden - 2).log()"],
    "backward": ["nonfinite_backward", "hidden = hidden + (hidden * 0).sqrt()"],
    "raise": ["backward_error", "hidden += 1"],
    "exception": ["forward_error", 'raise ValueError("no such batch")'],
}


def test_two_workers(tmp_path):
    """One test, so that the workers start once however the tests are spread over processes."""
    workers = run_workers(WORKER, tmp_path, 2, "main")
    for seen in workers:
        for form in TWO_WORKER_FORMS.split():
            assert_healthy(seen[f"healthy {form}"], 0.1 if form == "mixed" else 1e-4)
            assert_stopped(seen[f"watch {form}"], "backward", culprit=0 if form == "sequence" else 1)
        for form in ("fsdp", "tensor"):
            assert_stopped(seen[f"watch {form} forward"], "forward", culprit=1, step=0)
            assert_stopped(seen[f"watch {form} raise"], "raise", culprit=0)
            assert seen[f"set-up {form}"]["ok"]
            assert seen[f"set-up {form}"]["parameters"].keys() == seen[f"set-up {form}"]["plain"].keys()
        for form in ("fsdp", "tensor", "sequence"):
            assert seen[f"history {form}"]["seen"] == pytest.approx(seen[f"history {form}"]["plain"], rel=1e-5)
        assert list(seen["healthy fsdp"]["loss"]["parameters"]) == list(seen["healthy fsdp"]["plain"])
        assert seen["in the middle"] is True
        assert seen["freed"]["parameters"] == {"weight": [[512, 512], pytest.approx(seen["freed"]["plain"], rel=1e-4)]}
        assert seen["output"]["ok"]
        assert seen["destroying"]["ok"]
    for form in ("fsdp", "tensor"):
        for fault in LINES:
            assert_located([seen[f"{fault} {form} one"] for seen in workers], fault, culprit=1, form=form)
    assert_questions(workers[1]["questions fsdp"], workers[1]["questions tensor"])


@pytest.mark.slow
def test_other_habits_and_a_lean_log(tmp_path):
    workers = run_workers(WORKER, tmp_path, 2, "more")
    for seen in workers:
        for name in [name for name in seen if name.startswith("habit")]:
            assert [kind for kind, _ in seen[name]["alarms"]] == ["stale_gradient"] * ("never_zeroing" in name), name
            assert seen[name]["bad"].startswith("At step 1 on worker 1, "), name
            assert seen[name]["goes on"], name
        for form in ("fsdp", "tensor"):
            assert_healthy(seen[f"lean healthy {form}"], 1e-4)
            assert_stopped(seen[f"watch {form} first worker"], "forward", culprit=0)
            for fault, line in LINES.items():
                assert (seen[f"{fault} {form} all"]["alarms"], seen[f"{fault} {form} all"]["goes on"]) == ([line], True)
        assert "FSDP1" in seen["first fsdp"]["check"]
        assert "could not be replayed" in seen["first fsdp"]["text"]
        assert seen["first fsdp"]["is sound"]
    for form in ("fsdp", "tensor"):
        assert_located([seen[f"lean backward {form}"] for seen in workers], "backward", culprit=1, form=form)
    assert_questions(workers[1]["lean questions fsdp"], workers[1]["lean questions tensor"])
    error, note, is_undone = workers[1]["raising alone"]
    assert "modified by an inplace operation" in error
    assert "undid the step on this worker" in note
    assert is_undone


@pytest.mark.slow
def test_four_workers_in_a_grid(tmp_path):
    workers = run_workers(WORKER, tmp_path, 4, "grid")
    for form in ("hybrid", "both", "partly"):
        assert_located([seen[f"exception {form}"] for seen in workers], "exception", culprit=3, form=form)
        for seen in workers:
            assert_healthy(seen[f"healthy {form}"], 1e-4)
            assert_stopped(seen[f"watch {form}"], "backward", culprit=3)
            assert seen[f"history {form}"]["seen"] == pytest.approx(seen[f"history {form}"]["plain"], rel=1e-5)


def assert_as_plain(parameters, plain, tolerance):
    assert parameters == {name: [shape, pytest.approx(norm, rel=tolerance)] for name, (shape, norm) in plain.items()}


def assert_healthy(seen, tolerance):
    assert_as_plain(seen["loss"]["parameters"], seen["plain"], tolerance)
    for check in ("loss", "loop 0", "loop 2"):
        assert seen[check]["ok"], seen[check]["text"]
        assert seen[check]["parameters"].keys() == seen["plain"].keys()
        assert "this worker's" in " ".join(seen[check]["text"].split())
    assert seen["goes on"]


def assert_located(workers, fault, culprit, form):
    """The culprit's report has the line, and the others point away from themselves."""
    for rank, seen in enumerate(workers):
        text = " ".join(seen["text"].split())
        if rank == culprit:
            assert seen["alarms"] == [LINES[fault]], text
        elif (fault, form) == ("cut", "tensor"):  # the layer before the cut is each worker's own
            assert seen["ok"], text
        else:
            assert len(seen["alarms"]) == 1, text
            assert "OtherWorkerError" in text or "other workers' values" in text
        assert seen["goes on"]


def assert_stopped(seen, fault, culprit, step=2):
    assert seen["text"].startswith(f"At step {step} on worker {culprit}, ")
    assert "The step was undone." in seen["text"]
    assert (seen["alarms"], seen["goes on"]) == ([LINES[fault]], True)


def assert_questions(fsdp, tensor):
    assert fsdp["released"]["ok"]
    assert_as_plain(fsdp["released"]["parameters"], fsdp["plain"], 1e-4)
    assert "needs the other workers" in tensor["release"]
    for seen in (fsdp, tensor):
        assert seen["alarms"] == [LINES["cut"]]
        assert "check again on all workers" in seen["fix"]
        assert seen["goes on"]
