"""The derivative is asked for with respect to a slice that the network never saw."""

import torch
from torch import nn

EXPECT = {"kind": ["unused", "backward_error", "forward_error"], "parameters": {}, "raises": "RuntimeError", "own_backward": True}


def build():
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(2, 6), nn.Tanh(), nn.Linear(6, 1))

    def step():
        points = torch.rand(8, 2, requires_grad=True)
        u = net(points)
        (slope,) = torch.autograd.grad(u.sum(), points[:, 0], create_graph=True)  # culprit
        slope.square().mean().backward()

    return step, (), {"wrt": net}
