"""`%%gradcheck --watch` in a real IPython."""

import pytest
import torch
from IPython.core.error import UsageError
from support.small_training import POISONED, SET_UP

import gradviz

LOOP = """\
for x in data[:20]:
    features = torch.log(x)
    model(features).square().mean().backward()
    update()
"""


@pytest.fixture
def run(shell):
    def run(cell):
        return shell.run_cell(cell, store_history=True)

    run("%load_ext gradviz")
    run(f"poisoned = {POISONED}\n{SET_UP}")
    return run


def test_a_bad_step_fails_the_cell_and_is_kept_saved_and_fixed(run, shell):
    error = run(f"%%gradcheck --watch -o report --save bad.json --wrt model\n{LOOP}").error_in_exec
    report = shell.user_ns["report"]
    assert isinstance(error, gradviz.BadStep) and (error.step, error.report) == (POISONED, report)
    assert (report.findings[0].source.file, report.findings[0].source.line) == ("Cell In[3]", 3)
    assert gradviz.load("bad.json").findings[0].message == report.findings[0].message
    assert torch.equal(shell.user_ns["model"].weight, shell.user_ns["history"][POISONED - 1])
    assert report.rerun(fix=report.findings[:1]).loss < float("inf")

    run("%gradfix")
    assert run(shell.rl_next_input).success and len(shell.user_ns["history"]) == POISONED + 20
    assert shell.user_ns["report"] is None


def test_a_file_that_cannot_be_saved_hides_no_bad_step(run, shell):
    error = run(f"%%gradcheck --watch --save missing/bad.json\n{LOOP}").error_in_exec
    assert error.report is shell.user_ns["_report"] and "no folder missing" in error.__notes__[-1]


@pytest.mark.parametrize(("ending", "shown"), [("len(history)", 5), ("len(history);  # quiet", None)])
def test_a_healthy_cell_shows_its_last_value(run, capsys, ending, shown):
    assert run(f"%%gradcheck --watch\nfor x in data[:5]: step(x)\n{ending}").result == shown
    assert "None of 5 steps went bad." in capsys.readouterr().out


def test_a_cell_that_does_not_train_says_so(run, capsys):
    assert run("%%gradcheck --watch\nloss = loss_of(data[0])").success
    assert "Nothing was watched" in capsys.readouterr().err


@pytest.mark.parametrize(
    "cells",
    [
        ["%gradcheck --watch [step(x) for x in data[:20]]"],
        ["stop = 0", "for x in data[:stop]: step(x)\nstop = 20", "%gradcheck --watch"],
        ["def train():\n    for x in data[:20]:\n        step(x)", "%%gradcheck --watch\ntrain()"],
    ],
    ids=["line", "last cell", "earlier function"],
)
def test_the_loop_may_stand_elsewhere(run, cells):
    error = [run(cell) for cell in cells][-1].error_in_exec
    assert error.step == POISONED and error.report.findings[0].source.code.endswith("# culprit")


def test_the_users_exception_is_shown_as_in_a_plain_cell(run, capsys):
    error = run("%%gradcheck --watch\nfor i, x in enumerate(data):\n    step(x)\n    1 / (i - 3)").error_in_exec
    shown = capsys.readouterr().out
    assert type(error) is ZeroDivisionError and "1 / (i - 3)" in shown and "gradviz" not in shown


def test_an_option_of_a_check_is_refused_before_anything_runs(run, shell):
    error = run(f"%%gradcheck --watch --steps 3\n{LOOP}").error_in_exec
    assert isinstance(error, UsageError) and "cannot be combined with --steps" in str(error)
    assert not shell.user_ns["history"]
