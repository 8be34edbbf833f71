"""An RMSE whose error is exactly zero."""

import copy

import torch
import torch.nn.functional as F
from torch import nn

EXPECT = {"kind": ["nonfinite_backward"], "parameters": {"weight": "nonfinite"}}


def build():
    torch.manual_seed(0)
    model, x = nn.Linear(4, 2), torch.randn(8, 4)
    teacher = copy.deepcopy(model).requires_grad_(False)

    def loss():
        error = F.mse_loss(model(x), teacher(x))
        return torch.sqrt(error)  # culprit

    return loss, (), {"wrt": model}
