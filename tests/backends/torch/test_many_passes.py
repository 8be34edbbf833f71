"""A fault in every one of many micro-batches is reported as it is in a few."""

import json

import pytest
import torch
from support.cases import alarms
from torch import nn

import gradviz
from gradviz.widget.session import Session

FAULTS = {
    "stop_gradient": lambda h: h.detach(),
    "zero_gradient": lambda h: h * 0,
    "nonfinite_backward": lambda h: h + (h * 0).sqrt(),
}


def check(fault, passes):
    torch.manual_seed(0)
    first, last, x = nn.Linear(4, 4), nn.Linear(4, 1), torch.randn(8, 4)
    optimizer = torch.optim.SGD([*first.parameters(), *last.parameters()], 0.001)

    def train():
        for _ in range(passes):
            (last(fault(first(x))) - 1).square().mean().backward()
        optimizer.step()

    return gradviz.check(train)


@pytest.mark.parametrize("kind", FAULTS)
def test_one_finding_and_a_report_of_the_same_size(kind):
    few, many = check(FAULTS[kind], 16), check(FAULTS[kind], 128)
    assert len(many.passes) == 128 and [finding.kind for finding in alarms(many)] == [kind]
    assert len(str(many)) < len(str(few)) + 20
    assert len(json.dumps(Session(many).state())) < 1.5 * len(json.dumps(Session(few).state()))
