"""Healthy: gradients are accumulated, and each task's loss is divided by its own detached value."""

import torch
from torch import nn

EXPECT = {"kind": [], "parameters": {"body": "flowing"}, "own_backward": True}


def build():
    torch.manual_seed(0)
    body, heads = nn.Linear(4, 6), nn.ModuleList(nn.Linear(6, 1) for _ in range(2))
    optimizer = torch.optim.Adam([*body.parameters(), *heads.parameters()])

    def train(batches):
        for number, x in enumerate(batches):
            loss = heads[number % 2](body(x).relu()).square().mean()
            (loss / loss.item() / 2).backward()
            if number % 2:
                optimizer.step()
                optimizer.zero_grad()

    return train, (torch.randn(8, 5, 4),), {"wrt": {"body": body.weight}}
