"""Healthy: biases before batch normalisation, in-place activations, and blocks whose last scale starts at zero."""

import torch
import torch.nn.functional as F
from torch import nn

EXPECT = {"kind": [], "parameters": {"stem.weight": "flowing"}}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(True), nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4))
        nn.init.zeros_(self.body[-1].weight)

    def forward(self, x):
        out = self.body(x)
        out += x
        return F.relu(out, inplace=True)


def build():
    torch.manual_seed(0)
    model = nn.ModuleDict({"stem": nn.Conv2d(1, 4, 3), "blocks": nn.Sequential(Block(), Block()), "head": nn.Linear(4, 3)})

    def loss(x, y):
        return F.cross_entropy(model.head(model.blocks(model.stem(x)).mean((2, 3))), y, label_smoothing=0.1)

    return loss, (torch.randn(4, 1, 8, 8), torch.randint(3, (4,))), {"wrt": model}
