"""The indices of `torch.max` go into the loss."""

import torch
import torch.nn.functional as F
from torch import nn

EXPECT = {"kind": ["non_differentiable"], "parameters": {"weight": "none"}, "raises": "RuntimeError", "own_backward": True}


def build():
    torch.manual_seed(0)
    model = nn.Linear(4, 3)

    def step(x, y):
        _, predicted = torch.max(model(x), 1)  # culprit
        F.mse_loss(predicted.float(), y).backward()

    return step, (torch.randn(8, 4), torch.randint(3, (8,)).float()), {"wrt": model}
