"""A gradient penalty is built from `.grad`, which has no graph."""

import torch
from torch import nn

EXPECT = {"kind": ["not_recorded", "stop_gradient", "left_graph"], "parameters": {"0.weight": "flowing"}, "own_backward": True}


def build():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 6), nn.Tanh(), nn.Linear(6, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def step(data):
        x = data.clone().requires_grad_()
        model(x).sum().backward()  # culprit
        penalty = x.grad.square().sum(-1).mean()  # culprit
        optimizer.zero_grad()
        (model(data).square().mean() + 10 * penalty).backward()
        optimizer.step()

    return step, (torch.randn(8, 3),), {"wrt": model}
