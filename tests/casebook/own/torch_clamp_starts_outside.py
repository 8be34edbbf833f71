"""A learned temperature starts outside its clamp and never moves."""

import torch
import torch.nn.functional as F
from torch import nn

EXPECT = {"kind": ["zero_gradient"], "parameters": {"temperature": "zero", "weight": "flowing"}}


def build():
    torch.manual_seed(0)
    model, temperature, x = nn.Linear(4, 3), nn.Parameter(torch.tensor(5.0)), torch.randn(8, 4)

    def loss():
        bounded = temperature.clamp(0.01, 1.0)  # culprit
        return F.cross_entropy(model(x) / bounded, torch.arange(8) % 3)

    return loss, (), {"wrt": {"temperature": temperature, "weight": model.weight}}
