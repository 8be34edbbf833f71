"""The features were computed once, before the loop, so the second step's backward raises."""

import torch
from torch import nn

EXPECT = {"kind": ["backward_error"], "parameters": {}, "raises": "RuntimeError", "own_backward": True}


def build():
    torch.manual_seed(0)
    log_scale, head = nn.Parameter(torch.zeros(4)), nn.Linear(4, 1)
    optimizer = torch.optim.SGD([log_scale, *head.parameters()], 0.1)
    scale = log_scale.exp()  # culprit

    def train(x):
        for _ in range(10):
            optimizer.zero_grad()
            head(x * scale).square().mean().backward()  # culprit
            optimizer.step()

    return train, (torch.randn(8, 4),), {"wrt": {"log_scale": log_scale, "head": head}}
