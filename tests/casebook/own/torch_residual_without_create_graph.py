"""A physics-informed network fits its boundary and ignores its equation."""

import torch
from torch import nn

EXPECT = {"kind": ["not_recorded", "stop_gradient"], "parameters": {"0.weight": "flowing"}, "own_backward": True}


def build():
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(1, 8), nn.Tanh(), nn.Linear(8, 1))
    optimizer = torch.optim.Adam(net.parameters())

    def step():
        t = torch.rand(16, 1, requires_grad=True)
        u = net(t)
        (slope,) = torch.autograd.grad(u, t, torch.ones_like(u))  # culprit
        loss = (slope - t.cos()).square().mean() + net(torch.ones(1, 1)).square().mean()
        loss.backward()
        optimizer.step()

    return step, (), {"wrt": net}
