"""A ReLU on a regression output that starts negative."""

import torch
from torch import nn

EXPECT = {"kind": ["zero_gradient"], "parameters": {"weight": "zero"}, "own_backward": True}


def build():
    torch.manual_seed(0)
    model = nn.Linear(3, 1)
    nn.init.constant_(model.bias, -5)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def train(x):
        for _ in range(100):
            optimizer.zero_grad()
            out = model(x).relu_()  # culprit
            (out - 2).square().mean().backward()
            optimizer.step()

    return train, (torch.randn(8, 3),), {"wrt": model}
