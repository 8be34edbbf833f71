"""A forgotten hook multiplies a gradient by an empty mask."""

import torch
from torch import nn

EXPECT = {"kind": ["zero_gradient"], "parameters": {"0.weight": "zero", "2.weight": "flowing"}}


def build():
    torch.manual_seed(0)
    model, x, mask = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 1)), torch.randn(8, 4), torch.zeros(6)

    def loss():
        h = model[1](model[0](x))
        h.register_hook(lambda gradient: gradient * mask)  # culprit
        return model[2](h).square().mean()

    return loss, (), {"wrt": model}
