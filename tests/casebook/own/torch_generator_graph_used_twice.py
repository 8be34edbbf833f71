"""The discriminator's pass frees the generator's graph, since the fake batch is not detached."""

import torch
from torch import nn

EXPECT = {"kind": ["backward_error"], "parameters": {}, "raises": "RuntimeError", "own_backward": True}


def build():
    torch.manual_seed(0)
    g, d = nn.Sequential(nn.Linear(2, 4), nn.Tanh()), nn.Linear(4, 1)
    g_optimizer, d_optimizer = torch.optim.Adam(g.parameters()), torch.optim.Adam(d.parameters())

    def step(real, z):
        fake = g(z)  # culprit
        d_optimizer.zero_grad()
        (d(fake).mean() - d(real).sigmoid().mean()).backward()  # culprit
        d_optimizer.step()
        g_optimizer.zero_grad()
        (-d(fake).mean()).backward()  # culprit
        g_optimizer.step()

    return step, (torch.randn(8, 4), torch.randn(8, 2)), {"wrt": {"g": g[0].weight, "d": d.weight}}
