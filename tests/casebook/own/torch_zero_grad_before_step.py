"""zero_grad() stands between backward() and step(), so nothing is ever applied."""

import torch
from torch import nn

EXPECT = {"kind": ["not_optimized"], "parameters": {"weight": "flowing"}, "own_backward": True}


def build():
    torch.manual_seed(0)
    model = nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def train(x):
        for _ in range(1000):
            model(x).square().mean().backward()
            optimizer.zero_grad()
            optimizer.step()

    return train, (torch.randn(8, 4),), {"wrt": model}
