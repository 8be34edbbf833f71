"""Healthy: each task's gradient is read, projected and written back."""

import torch
from torch import nn

EXPECT = {"kind": [], "parameters": {"weight": "flowing"}, "own_backward": True}


def build():
    torch.manual_seed(0)
    model = nn.Linear(4, 2, bias=False)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def step(x):
        slopes = []
        for loss in (model(x) - 1).square().mean(0):
            loss.backward(retain_graph=True)
            slopes.append(model.weight.grad.clone())
            optimizer.zero_grad()
        first, second = slopes
        model.weight.grad = first - (first * second).sum().clamp(max=0) / second.square().sum() * second + second
        optimizer.step()

    return step, (torch.randn(8, 4),), {"wrt": model}
