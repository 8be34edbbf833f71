"""What the replay of a bad step may claim. That is decided in the core, and PyTorch stands for every framework."""

import math

import pytest
import torch
from support.cases import alarms
from support.watched import run_watched
from support.witness import Witness

import gradviz
from gradviz.record.readings import Reading, StepCall
from gradviz.trace.model import Incident
from gradviz.watching.replay import replay
from gradviz.watching.samples import Samples


def fed_by(*losses):
    """A step whose loss, as a function of its weight, is the next of these at each call. No replay can wind it back."""
    w, calls = torch.ones(2, requires_grad=True), Witness()

    def step():
        calls()
        losses[len(calls) - 1](w).sum().backward()

    return step


def nan(w):
    return w * math.nan


def healthy(w):
    return w * 2


@pytest.mark.parametrize(
    ("later", "words"),
    [
        ([healthy], "could not be put back"),
        ([], "raises IndexError"),
        ([lambda w: (w * 0).sqrt()], "has another fault"),
    ],
)
def test_a_replay_that_differs_names_no_cause(later, words):
    with pytest.raises(gradviz.BadStep) as caught:
        gradviz.watch(fed_by(nan, *later))()
    report = caught.value.report
    assert not report.ok and not alarms(report)
    assert "replay does not show" in str(report).splitlines()[0] and words in report.unchecked[0]


@pytest.mark.parametrize("loss", [healthy, nan])
@pytest.mark.parametrize(
    ("facts", "words"), [({"other_draws": "draw"}, "`draw`"), ({"steps_back": 3}, "did not begin from")]
)
def test_what_is_known_to_differ_is_said(facts, words, loss):
    incident = Incident(7, "the loss was NaN or Inf", Samples().history())
    report = replay(StepCall(fed_by(loss)), None, incident, Reading(False, bad_loss=True, **facts), is_alone=True)
    assert not report.ok and words in report.unchecked[0] and bool(alarms(report)) == (loss is nan)


SET_UP = """
import torch
torch.manual_seed(0)
model = torch.nn.Linear(3, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
data = torch.rand(9, 4, 3) + 0.5
data[7, 2] = 0
def features(images):
    return torch.log(images)
"""
LOOP = """
for images in data:
    optimizer.zero_grad()
    loss = model({}).square().mean()
    loss.backward()
    optimizer.step()
"""


def in_function(loop):
    return "def train():" + loop.replace("\n", "\n    ") + "\ntrain()\n"


@pytest.mark.parametrize("place", [str, in_function])
@pytest.mark.parametrize("features", ["torch.log(images)", "features(images)"])
def test_the_rows_are_named_and_the_fix_can_be_tried(features, place):
    out = run_watched(SET_UP + place(LOOP.format(features)))
    report, weight = out.bad_step.report, out.names["model"].weight.clone()
    assert "row 2 is bad. Look at `images[2]`" in report.findings[0].message
    fixed = report.rerun(fix=report.findings[:1])
    assert math.isfinite(fixed.loss) and not alarms(fixed), str(fixed)
    assert torch.equal(out.names["model"].weight, weight)


def test_the_rows_of_a_batch_that_the_step_cuts_out_are_named():
    loop = LOOP.replace("images in data", "at in range(9)").format("torch.log(data[at])")
    assert "In the batch of 4, row 2 is bad" in run_watched(SET_UP + loop).bad_step.report.findings[0].message


def test_an_update_that_makes_the_nan_leads_the_report_and_is_explained():
    torch.manual_seed(0)
    model, dead = torch.nn.Linear(2, 1).half(), torch.nn.Parameter(torch.ones(2, dtype=torch.half))
    optimizer = torch.optim.Adam([*model.parameters(), dead])

    def step(x):
        optimizer.zero_grad()
        (model(x).sum() + (dead - 2).relu().sum()).backward()
        optimizer.step()

    with pytest.raises(gradviz.BadStep) as caught:
        gradviz.watch(step)(torch.ones(3, 2).half())
    finding = caught.value.report.findings[0]
    assert finding.kind == "step_size" and "epsilon" in finding.message and "float32" in finding.fix
    assert "The update makes" in str(caught.value.report).splitlines()[0]
