"""The result of a layer is not assigned."""

import torch
from torch import nn

EXPECT = {"kind": ["unused"], "parameters": {"norm.weight": "none", "head.weight": "flowing"}}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.norm, self.head = nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Linear(6, 1)

    def forward(self, x):
        x = self.body(x)
        self.norm(x)  # culprit
        return self.head(x.relu())


def build():
    torch.manual_seed(0)
    model, x = Net(), torch.randn(8, 4)
    return lambda: model(x).square().mean(), (), {"wrt": model}
