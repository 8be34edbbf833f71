"""The first block is checkpointed, its input is plain data, and it never learns."""

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

EXPECT = {"kind": ["stop_gradient", "not_recorded"], "parameters": {"0.weight": "none", "1.weight": "flowing"}, "own_backward": True}


def build():
    torch.manual_seed(0)
    model = nn.ModuleList([nn.Linear(4, 6), nn.Linear(6, 1)])
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def step(x):
        h = checkpoint(model[0], x, use_reentrant=True)  # culprit
        model[1](h.tanh()).square().mean().backward()
        optimizer.step()

    return step, (torch.randn(8, 4),), {"wrt": model}
