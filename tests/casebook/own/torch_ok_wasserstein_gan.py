"""Healthy: a critic with weight clipping and several steps, frozen while the generator trains."""

import torch
from torch import nn

EXPECT = {"kind": [], "parameters": {"g/0.weight": "flowing", "d/0.weight": "flowing"}, "own_backward": True}


def build():
    torch.manual_seed(0)
    g = nn.Sequential(nn.Linear(2, 8), nn.BatchNorm1d(8), nn.ReLU(True), nn.Linear(8, 4))
    d = nn.Sequential(nn.Linear(4, 8), nn.LeakyReLU(0.2, True), nn.Linear(8, 1))
    g_optimizer, d_optimizer = torch.optim.RMSprop(g.parameters(), 1e-3), torch.optim.RMSprop(d.parameters(), 1e-3)

    def train(real):
        for _ in range(100):
            d.requires_grad_(True)
            for _ in range(3):
                d.zero_grad()
                (d(g(torch.randn(8, 2)).detach()).mean() - d(real).mean()).backward()
                d_optimizer.step()
                for p in d.parameters():
                    p.data.clamp_(-0.3, 0.3)
            d.requires_grad_(False)
            g.zero_grad()
            (-d(g(torch.randn(8, 2))).mean()).backward()
            g_optimizer.step()

    return train, (torch.randn(8, 4),), {"wrt": {"g": g, "d": d}}
