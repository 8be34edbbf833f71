"""Every weight starts at zero."""

import torch
from torch import nn

EXPECT = {"kind": ["zero_gradient"], "parameters": {"0.weight": "zero", "2.weight": "zero", "2.bias": "flowing"}}


def build():
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 1)), torch.randn(8, 4)
    for p in model.parameters():
        nn.init.zeros_(p)  # culprit

    def loss():
        return (model(x) - 1).square().mean()  # culprit

    return loss, (), {"wrt": model}
