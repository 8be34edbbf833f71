"""One sequence of the batch is all padding, and the softmax over its scores is NaN."""

import torch
from torch import nn

EXPECT = {"kind": ["nonfinite_forward"], "parameters": {"weight": "flowing"}}


def build():
    torch.manual_seed(0)
    project, x = nn.Linear(4, 4), torch.randn(3, 5, 4)
    padding = torch.arange(5) >= torch.tensor([[5], [2], [0]])

    def step():
        scores = project(x) @ x.mT
        scores = scores.masked_fill(padding[:, None], float("-inf"))  # culprit
        return (scores.softmax(-1) @ x).square().mean()  # culprit

    return step, (), {"wrt": project}
