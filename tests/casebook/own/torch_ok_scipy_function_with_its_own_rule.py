"""Healthy: a Function that computes in NumPy and supplies its derivative."""

import numpy as np
import torch
from torch import nn

EXPECT = {"kind": [], "parameters": {"weight": "flowing"}}


class Sinh(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.array = x.detach().numpy()
        return torch.from_numpy(np.sinh(ctx.array))

    @staticmethod
    def backward(ctx, upstream):
        return torch.from_numpy(upstream.numpy() * np.cosh(ctx.array))


def build():
    torch.manual_seed(0)
    model, x = nn.Linear(4, 2), torch.randn(8, 4)
    return lambda: (Sinh.apply(model(x)) - 1).square().mean(), (), {"wrt": model}
