"""Meta-learning adapts a deep copy, so nothing reaches the original."""

import copy

import torch
from torch import nn

EXPECT = {"kind": ["left_graph", "unused"], "parameters": {"weight": "none"}, "own_backward": True}


def build():
    torch.manual_seed(0)
    model = nn.Linear(4, 1)
    optimizer = torch.optim.Adam(model.parameters())

    def step(x):
        learner = copy.deepcopy(model)  # culprit
        inner = torch.optim.SGD(learner.parameters(), 0.1)
        learner(x[:4]).square().mean().backward()
        inner.step()
        optimizer.zero_grad()
        learner(x[4:]).square().mean().backward()  # culprit
        optimizer.step()  # culprit

    return step, (torch.randn(8, 4),), {"wrt": model}
