"""The weight penalty is summed with .item(), so its coefficient changes nothing."""

import torch
import torch.nn.functional as F
from torch import nn

EXPECT = {"kind": ["left_graph"], "parameters": {"0.weight": "flowing", "2.weight": "flowing"}, "own_backward": True}


def build():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def step(x, y):
        penalty = 0.0
        for p in model.parameters():
            penalty += p.abs().sum().item()  # culprit
        loss = F.mse_loss(model(x), y) + 0.01 * penalty
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    return step, (torch.randn(8, 4), torch.randn(8, 1)), {"wrt": model}
