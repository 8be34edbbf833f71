"""The classifier is replaced after the optimizer was made."""

import torch
import torch.nn.functional as F
from torch import nn

EXPECT = {"kind": ["not_optimized"], "parameters": {"0.weight": "flowing", "2.weight": "flowing"}, "own_backward": True}


def build():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 6), nn.ReLU(), nn.Linear(6, 10))
    optimizer = torch.optim.Adam(model.parameters())
    model[2] = nn.Linear(6, 2)

    def step(x, y):
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()

    return step, (torch.randn(8, 4), torch.randint(2, (8,))), {"wrt": model}
