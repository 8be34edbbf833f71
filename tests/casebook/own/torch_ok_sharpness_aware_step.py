"""Healthy: two passes per step, with the weights moved in between and moved back."""

import torch
import torch.nn.functional as F
from torch import nn

EXPECT = {"kind": [], "parameters": {"0.weight": "flowing"}, "own_backward": True}


def build():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 6), nn.GELU(), nn.Linear(6, 3))
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)

    def train(x, y):
        for _ in range(10):
            F.cross_entropy(model(x), y).backward()
            with torch.no_grad():
                norm = torch.stack([p.grad.norm() for p in model.parameters()]).norm()
                shifts = [0.05 * p.grad / (norm + 1e-12) for p in model.parameters()]
                for p, shift in zip(model.parameters(), shifts, strict=True):
                    p.add_(shift)
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            with torch.no_grad():
                for p, shift in zip(model.parameters(), shifts, strict=True):
                    p.sub_(shift)
            optimizer.step()
            optimizer.zero_grad()

    return train, (torch.randn(8, 4), torch.randint(3, (8,))), {"wrt": model}
