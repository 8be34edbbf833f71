"""Healthy: an attack takes seven gradient steps on the input before each update."""

import torch
import torch.nn.functional as F
from torch import nn

EXPECT = {"kind": [], "parameters": {"0.weight": "flowing", "2.bias": "flowing"}, "own_backward": True}


def build():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 3))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def step(x, y):
        delta = torch.zeros_like(x, requires_grad=True)
        for _ in range(7):
            F.cross_entropy(model(x + delta), y).backward()
            delta.data = (delta + 0.02 * delta.grad.sign()).clamp(-0.1, 0.1)
            delta.grad.zero_()
        optimizer.zero_grad()
        F.cross_entropy(model(x + delta.detach()), y).backward()
        optimizer.step()

    return step, (torch.randn(8, 4), torch.randint(3, (8,))), {"wrt": model}
