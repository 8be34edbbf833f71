"""Unscaled features saturate a sigmoid."""

import torch
import torch.nn.functional as F
from torch import nn

EXPECT = {"kind": ["zero_gradient", "vanishing"], "parameters": {"weight": ["zero", "flowing"]}}


def build():
    torch.manual_seed(0)
    model, x = nn.Linear(3, 1), 1e5 * (1 + torch.rand(8, 3))

    def loss():
        p = torch.sigmoid(model(x))  # culprit
        return F.binary_cross_entropy(p, (torch.arange(8.0) % 2)[:, None])

    return loss, (), {"wrt": model}
