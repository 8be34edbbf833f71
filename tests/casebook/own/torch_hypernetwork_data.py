"""A hypernetwork writes its output into another layer's weight through .data."""

import torch
from torch import nn

EXPECT = {"kind": ["left_graph", "stop_gradient"], "parameters": {"hyper.weight": "none", "hyper.bias": "none"}}


def build():
    torch.manual_seed(0)
    hyper, main = nn.Linear(3, 8), nn.Linear(4, 2)
    code, x = torch.randn(3), torch.randn(5, 4)

    def step():
        generated = hyper(code).view(2, 4)
        main.weight.data = generated  # culprit
        return main(x).square().mean()

    return step, (), {"wrt": {"hyper.weight": hyper.weight, "hyper.bias": hyper.bias}}
