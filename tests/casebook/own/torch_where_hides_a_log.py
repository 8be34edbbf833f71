"""A branch that `where` never picks still spoils the gradient."""

import torch
from torch import nn

EXPECT = {"kind": ["nonfinite_forward", "nonfinite_backward"], "parameters": {"weight": "nonfinite"}}


def build():
    torch.manual_seed(0)
    model, x = nn.Linear(4, 6), torch.randn(8, 4)

    def loss():
        h = model(x)
        curved = 1.055 * h ** (1 / 2.4) - 0.055  # culprit
        return torch.where(h > 0.003, curved, 12.92 * h).square().mean()

    return loss, (), {"wrt": model}
