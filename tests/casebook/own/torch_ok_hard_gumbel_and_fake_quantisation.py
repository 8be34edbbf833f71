"""Healthy: hard Gumbel samples, fake quantisation and a gradient reversal."""

import torch
import torch.nn.functional as F
from torch import nn

EXPECT = {"kind": [], "parameters": {"choose": "flowing", "table": "flowing"}}


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, upstream):
        return upstream.neg()


def build():
    torch.manual_seed(0)
    choose, table, x = nn.Linear(4, 5), nn.Parameter(torch.randn(5, 4)), torch.randn(8, 4)

    def loss():
        picks = F.gumbel_softmax(Reverse.apply(choose(x)), hard=True)
        return F.mse_loss(picks @ torch.fake_quantize_per_tensor_affine(table, 0.1, 0, -128, 127), x)

    return loss, (), {"wrt": {"choose": choose.weight, "table": table}}
