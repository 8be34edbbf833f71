"""`log(1 + exp(x))` overflows, behind a `where` that picks the linear branch."""

import torch
from torch import nn

EXPECT = {"kind": ["nonfinite_forward", "nonfinite_backward"], "parameters": {"weight": "nonfinite"}}


def build():
    torch.manual_seed(0)
    model, x = nn.Linear(4, 4), 200 * torch.randn(8, 4)

    def loss():
        h = model(x)
        soft = torch.log(1 + torch.exp(h))  # culprit
        return torch.where(h > 20, h, soft).mean()

    return loss, (), {"wrt": model}
