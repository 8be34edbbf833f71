"""Predicted coordinates are rounded to pixels before the loss."""

import torch
import torch.nn.functional as F
from torch import nn

EXPECT = {"kind": ["zero_gradient", "non_differentiable"], "parameters": {"weight": "zero", "bias": "zero"}}


def build():
    torch.manual_seed(0)
    model, x, y = nn.Linear(4, 2), torch.randn(8, 4), 10 * torch.rand(8, 2)

    def step():
        pixels = (10 * model(x)).round()  # culprit
        return F.l1_loss(pixels, y)

    return step, (), {"wrt": model}
