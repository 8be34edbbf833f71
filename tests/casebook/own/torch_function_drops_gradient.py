"""A custom Function returns None for its learned scale."""

import torch
from torch import nn

EXPECT = {"kind": ["non_differentiable"], "parameters": {"scale": "none", "weight": "flowing"}}


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, scale):
        ctx.scale = scale
        return x * scale

    @staticmethod
    def backward(ctx, upstream):
        return upstream * ctx.scale, None  # culprit


def build():
    torch.manual_seed(0)
    model, scale, x = nn.Linear(3, 3), nn.Parameter(torch.ones(3)), torch.randn(5, 3)

    def step():
        return Scale.apply(model(x), scale).square().mean()  # culprit

    return step, (), {"wrt": {"scale": scale, "weight": model.weight}}
