"""A grid is built from a learned width with `linspace`, which reads it as a number."""

import torch
from torch import nn

EXPECT = {"kind": ["left_graph", "non_differentiable"], "parameters": {"width": "none", "height": "flowing"}}


def build():
    torch.manual_seed(0)
    width, height = nn.Parameter(torch.tensor(0.5)), nn.Parameter(torch.tensor(2.0))

    def loss():
        grid = torch.linspace(0, width, 6)  # culprit
        return (height * grid.sin() - 1).square().mean()

    return loss, (), {"wrt": {"width": width, "height": height}}
