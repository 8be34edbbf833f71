"""`nn.Parameter(...).double()` is no parameter, so the optimizer never sees the scale."""

import torch
from torch import nn

EXPECT = {"kind": ["not_optimized"], "parameters": {"weight": "flowing"}, "own_backward": True}


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 2).double()
        self.scale = nn.Parameter(torch.ones(2)).double()  # culprit

    def forward(self, x):
        return self.layer(x) * self.scale  # culprit


def build():
    torch.manual_seed(0)
    model = Scaled()
    optimizer = torch.optim.Adam(model.parameters())

    def step(x):
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()

    return step, (torch.randn(8, 4).double(),), {"wrt": {"weight": model.layer.weight, "scale": model.scale}}
