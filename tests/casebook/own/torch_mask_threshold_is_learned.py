"""A learned threshold only enters a comparison."""

import torch
import torch.nn.functional as F
from torch import nn

EXPECT = {"kind": ["non_differentiable"], "parameters": {"threshold": "none", "weight": "flowing"}}


def build():
    torch.manual_seed(0)
    layer, threshold, x = nn.Linear(4, 3), nn.Parameter(torch.tensor(0.2)), torch.randn(8, 4)

    def loss():
        keep = layer.weight.abs() > threshold  # culprit
        return F.linear(x, torch.where(keep, layer.weight, 0.0)).square().mean()

    return loss, (), {"wrt": {"threshold": threshold, "weight": layer.weight}}
