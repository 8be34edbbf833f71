"""A sparsity penalty counts the non-zero weights."""

import torch
from torch import nn

EXPECT = {"kind": ["non_differentiable", "zero_gradient"], "parameters": {"weight": "flowing"}}


def build():
    torch.manual_seed(0)
    model, x = nn.Linear(4, 2), torch.randn(8, 4)

    def loss():
        count = torch.norm(model.weight, p=0)  # culprit
        return model(x).square().mean() + 0.1 * count

    return loss, (), {"wrt": model}
