"""The model is copied after the optimizer was made, and the copy is what runs."""

import copy

import torch
from torch import nn

EXPECT = {"kind": ["not_optimized", "unused"], "parameters": {}, "own_backward": True}


def build():
    torch.manual_seed(0)
    first = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 1))
    optimizer = torch.optim.SGD(first.parameters(), 0.1)
    model = copy.deepcopy(first)

    def step(x):
        optimizer.zero_grad()
        loss = model(x).square().mean()  # culprit
        loss.backward()  # culprit
        optimizer.step()  # culprit

    return step, (torch.randn(8, 4),), {"wrt": model}
