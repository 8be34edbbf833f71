"""Healthy: each network is frozen while the other one trains, and the critic has an R1 penalty."""

import torch
import torch.nn.functional as F
from torch import nn

EXPECT = {"kind": [], "parameters": {"g": "flowing", "d": "flowing"}, "own_backward": True}


def build():
    torch.manual_seed(0)
    g, d = nn.Sequential(nn.Linear(2, 6), nn.ReLU(), nn.Linear(6, 3)), nn.Sequential(nn.Linear(3, 6), nn.LeakyReLU(0.2), nn.Linear(6, 1))
    g_optimizer, d_optimizer = torch.optim.Adam(g.parameters()), torch.optim.Adam(d.parameters())

    def train(real):
        for _ in range(10):
            g.requires_grad_(False), d.requires_grad_(True)
            d.zero_grad()
            (F.softplus(d(g(torch.randn(8, 2)))).mean() + F.softplus(-d(real)).mean()).backward()
            d_optimizer.step()
            x = real.detach().requires_grad_()
            score = d(x)
            (slope,) = torch.autograd.grad(score.sum(), x, create_graph=True)
            d.zero_grad()
            (slope.square().sum(1).mean() + 0 * score[0]).backward()
            d_optimizer.step()
            g.requires_grad_(True), d.requires_grad_(False)
            g.zero_grad()
            F.softplus(-d(g(torch.randn(8, 2)))).mean().backward()
            g_optimizer.step()

    return train, (torch.randn(8, 3),), {"wrt": {"g": g[0].weight, "d": d[0].weight}}
