"""Healthy: a low-rank adapter that starts at zero, on a frozen base, with checkpointing."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

EXPECT = {"kind": [], "parameters": {"up.weight": "flowing", "down.weight": ["zero", "flowing"]}, "own_backward": True}


def build():
    torch.manual_seed(0)
    model = nn.ModuleDict({"base": nn.Linear(6, 6), "down": nn.Linear(6, 2, False), "up": nn.Linear(2, 6, False)})
    model.base.requires_grad_(False)
    nn.init.zeros_(model.up.weight)
    optimizer = torch.optim.AdamW(model.parameters())

    def step(x):
        h = checkpoint(lambda x: model.base(x) + model.up(model.down(F.dropout(x, 0.1))), x, use_reentrant=False)
        F.mse_loss(h, x).backward()
        optimizer.step()

    return step, (torch.randn(8, 6),), {"wrt": model}
