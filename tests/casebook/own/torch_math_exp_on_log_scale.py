"""`math.exp` takes a learned log-scale out of the graph."""

import math

import torch
import torch.nn.functional as F
from torch import nn

EXPECT = {"kind": ["left_graph"], "parameters": {"log_scale": "none", "weight": "flowing"}}


def build():
    torch.manual_seed(0)
    model, log_scale, x = nn.Linear(4, 3), nn.Parameter(torch.tensor(0.0)), torch.randn(8, 4)

    def loss():
        scale = math.exp(log_scale)  # culprit
        return F.cross_entropy(model(x) * scale, torch.arange(8) % 3)

    return loss, (), {"wrt": {"log_scale": log_scale, "weight": model.weight}}
