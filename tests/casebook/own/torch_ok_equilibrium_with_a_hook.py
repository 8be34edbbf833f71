"""Healthy: a fixed point is found without a graph, and a hook solves for its gradient."""

import torch
from torch import nn

EXPECT = {"kind": [], "parameters": {"weight": "flowing"}, "own_backward": True}


def build():
    torch.manual_seed(0)
    layer = nn.Linear(4, 4)

    def step(x):
        z = torch.zeros_like(x)
        with torch.no_grad():
            for _ in range(20):
                z = (layer(z) + x).tanh()
        z = (layer(z) + x).tanh()
        start = z.detach().requires_grad_()
        once = (layer(start) + x).tanh()

        def solve(gradient):
            g = gradient
            for _ in range(20):
                g = torch.autograd.grad(once, start, g, retain_graph=True)[0] + gradient
            return g

        z.register_hook(solve)
        z.square().mean().backward()

    return step, (torch.randn(8, 4),), {"wrt": layer}
