"""A custom Function forgets the gradient slot of its second argument."""

import torch
from torch import nn

EXPECT = {"kind": ["backward_error"], "parameters": {}, "raises": "RuntimeError"}


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor):
        ctx.factor = factor
        return x.view_as(x)

    @staticmethod
    def backward(ctx, upstream):
        return -ctx.factor * upstream  # culprit


def build():
    torch.manual_seed(0)
    model, x = nn.Linear(4, 2), torch.randn(8, 4)

    def loss():
        h = Reverse.apply(model(x), 0.5)  # culprit
        return h.square().mean()

    return loss, (), {"wrt": model}
