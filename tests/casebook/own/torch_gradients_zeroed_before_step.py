"""The gradients are set to zero between `backward` and `step`."""

import torch
from torch import nn

EXPECT = {"kind": ["not_optimized"], "parameters": {"weight": "flowing"}, "own_backward": True}


def build():
    torch.manual_seed(0)
    model = nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def step(x):
        model(x).square().mean().backward()  # culprit
        optimizer.zero_grad(set_to_none=False)  # culprit
        optimizer.step()  # culprit

    return step, (torch.randn(8, 4),), {"wrt": model}
