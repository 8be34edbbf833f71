"""The code asserts that its loss is no NaN, three ops after a division by a count of zero."""

import torch
from torch import nn

EXPECT = {"kind": ["nonfinite_forward"], "parameters": {}, "raises": "AssertionError", "own_backward": True}


def build():
    torch.manual_seed(0)
    model = nn.Linear(4, 1)

    def step(x, positive):
        error = model(x).squeeze(1).square()
        loss = (error * positive).sum() / positive.sum()  # culprit
        loss = loss + 0.1 * error.mean()
        assert not torch.isnan(loss)
        loss.backward()

    return step, (torch.randn(8, 4), torch.zeros(8)), {"wrt": model}
