"""Healthy: the graph is cut on purpose, and the gradient is carried across by a second call."""

import torch
from torch import nn

EXPECT = {"kind": [], "parameters": {"0.weight": "flowing", "1.weight": "flowing"}, "own_backward": True}


def build():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 6), nn.Linear(6, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def train(x):
        for _ in range(5):
            optimizer.zero_grad()
            sent = model[0](x)
            received = sent.detach().requires_grad_()
            model[1](received).square().mean().backward()
            sent.backward(received.grad)
            optimizer.step()

    return train, (torch.randn(8, 4),), {"wrt": model}
