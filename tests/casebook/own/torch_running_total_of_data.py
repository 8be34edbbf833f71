"""A loss is summed through `.data` into a fresh variable."""

import torch
from torch import nn

EXPECT = {"kind": ["stop_gradient", "left_graph"], "parameters": {"weight": "none"}, "own_backward": True}


def build():
    torch.manual_seed(0)
    model = nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def step(x):
        total = torch.zeros(1, requires_grad=True)
        for row in x:
            total = total + model(row).square().data  # culprit
        total.backward()
        optimizer.step()

    return step, (torch.randn(3, 4),), {"wrt": model}
