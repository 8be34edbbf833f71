"""A hand-written update skips parameters without a gradient, which hides a stray .data."""

import torch
import torch.nn.functional as F
from torch import nn

EXPECT = {"kind": ["stop_gradient"], "parameters": {"0.weight": "none", "2.weight": "flowing"}, "own_backward": True}


def build():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 1))

    def train(x, y):
        for _ in range(500):
            h = model[:2](x).data  # culprit
            model.zero_grad()
            F.mse_loss(model[2](h), y).backward()
            for p in model.parameters():
                if p.grad is not None:
                    p.data -= 0.1 * p.grad.data

    return train, (torch.randn(8, 4), torch.randn(8, 1)), {"wrt": model}
