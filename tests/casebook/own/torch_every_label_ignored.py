"""A batch whose labels are all padding gives a NaN loss."""

import torch
import torch.nn.functional as F
from torch import nn

EXPECT = {"kind": ["nonfinite_forward"], "parameters": {}}


def build():
    torch.manual_seed(0)
    model, x, y = nn.Linear(4, 3), torch.randn(8, 4), torch.full((8,), -100)

    def loss():
        logits = model(x)
        return F.cross_entropy(logits, y)  # culprit

    return loss, (), {"wrt": model}
