"""A LayerNorm after a single output erases it."""

import torch
import torch.nn.functional as F
from torch import nn

EXPECT = {"kind": ["zero_gradient"], "parameters": {"body": "zero", "shift": "flowing"}}


def build():
    torch.manual_seed(0)
    body, norm, x = nn.Linear(4, 1), nn.LayerNorm(1), torch.randn(8, 4)

    def loss():
        h = body(x)
        h = norm(h)  # culprit
        return F.mse_loss(h, x[:, :1])

    return loss, (), {"wrt": {"body": body.weight, "shift": norm.bias}}
