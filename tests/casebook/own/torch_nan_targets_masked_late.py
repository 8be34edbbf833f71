"""Missing targets are NaN, and the mask is applied after the squared error."""

import torch
from torch import nn

EXPECT = {"kind": ["nonfinite_forward"], "parameters": {"weight": "nonfinite"}}


def build():
    torch.manual_seed(0)
    model, x, y = nn.Linear(4, 3), torch.randn(8, 4), torch.randn(8, 3)
    y[2, 1] = float("nan")

    def loss(x, y):
        error = (model(x) - y) ** 2  # culprit
        return error[~torch.isnan(y)].mean()

    return loss, (x, y), {"wrt": model}
