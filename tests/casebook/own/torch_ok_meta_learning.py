"""Healthy: second-order meta-learning through functional_call."""

import torch
import torch.nn.functional as F
from torch import nn

EXPECT = {"kind": [], "parameters": {"0.weight": "flowing", "2.bias": "flowing"}, "own_backward": True}


def build():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(2, 6), nn.Tanh(), nn.Linear(6, 1))
    optimizer = torch.optim.Adam(model.parameters())

    def step(x, y):
        fast = dict(model.named_parameters())
        for _ in range(4):
            inner = F.mse_loss(torch.func.functional_call(model, fast, x[:4]), y[:4])
            slopes = torch.autograd.grad(inner, list(fast.values()), create_graph=True)
            fast = {name: w - 0.1 * slope for (name, w), slope in zip(fast.items(), slopes, strict=True)}
        F.mse_loss(torch.func.functional_call(model, fast, x[4:]), y[4:]).backward()
        optimizer.step()

    return step, (torch.randn(8, 2), torch.randn(8, 1)), {"wrt": model}
