"""A hypernetwork's output is put into a model with `vector_to_parameters`."""

import torch
from torch import nn

EXPECT = {"kind": ["left_graph", "stop_gradient"], "parameters": {"weight": "none"}}


def build():
    torch.manual_seed(0)
    hyper, main, x = nn.Linear(3, 10), nn.Linear(4, 2), torch.randn(8, 4)

    def loss():
        flat = hyper(torch.ones(3))
        nn.utils.vector_to_parameters(flat, main.parameters())  # culprit
        return main(x).square().mean()

    return loss, (), {"wrt": hyper}
