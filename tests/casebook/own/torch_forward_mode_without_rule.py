"""A directional derivative goes through cdist, which has no forward-mode rule."""

import torch
from torch import nn

EXPECT = {"kind": ["no_gradient_defined"], "parameters": {}, "raises": "NotImplementedError"}


def build():
    torch.manual_seed(0)
    centres, x = nn.Parameter(torch.randn(4, 3)), torch.randn(5, 3)

    def energy(points):
        return torch.cdist(points, centres).sum()  # culprit

    return lambda: torch.func.jvp(energy, (x,), (torch.ones_like(x),))[1], (), {"wrt": {"centres": centres}}
