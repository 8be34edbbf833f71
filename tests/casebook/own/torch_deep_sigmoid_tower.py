"""Twenty sigmoid layers leave the first ones with nothing."""

import torch
import torch.nn.functional as F
from torch import nn

EXPECT = {"kind": ["vanishing"], "parameters": {"0.weight": "flowing"}}


def build():
    torch.manual_seed(0)
    layers, x, y = nn.ModuleList(nn.Linear(8, 8) for _ in range(20)), torch.randn(6, 8), torch.rand(6, 8)

    def step():
        h = x
        for layer in layers:
            h = torch.sigmoid(layer(h))  # culprit
        return F.mse_loss(h, y)

    return step, (), {"wrt": layers}
