"""Healthy: elastic weight consolidation, weighted by squared gradients from an earlier pass."""

import torch
from torch import nn

EXPECT = {"kind": [], "parameters": {"weight": "flowing"}, "own_backward": True}


def build():
    torch.manual_seed(0)
    model = nn.Linear(4, 2)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def train(old, new):
        model(old).logsumexp(-1).mean().backward()
        fisher = [p.grad**2 for p in model.parameters()]
        anchors = [p.detach().clone() for p in model.parameters()]
        for _ in range(5):
            penalty = sum((f * (p - a) ** 2).sum() for f, p, a in zip(fisher, model.parameters(), anchors, strict=True))
            optimizer.zero_grad()
            (model(new).square().mean() + 10 * penalty).backward()
            optimizer.step()

    return train, (torch.randn(8, 4), torch.randn(8, 4)), {"wrt": model}
