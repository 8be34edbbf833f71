"""A gate is sampled with `torch.bernoulli`."""

import torch
from torch import nn

EXPECT = {"kind": ["zero_gradient", "non_differentiable"], "parameters": {"gate": "zero", "body": "flowing"}}


def build():
    torch.manual_seed(0)
    gate, body, x = nn.Linear(4, 3), nn.Linear(4, 3), torch.randn(8, 4)

    def loss():
        open_ = torch.bernoulli(gate(x).sigmoid())  # culprit
        return (open_ * body(x) - 1).square().mean()

    return loss, (), {"wrt": {"gate": gate.weight, "body": body.weight}}
