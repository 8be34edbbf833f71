"""Healthy: a mixture of experts in which one expert gets no token of this batch."""

import torch
import torch.nn.functional as F
from torch import nn

EXPECT = {"kind": [], "parameters": {"router.weight": "flowing"}}


def build():
    torch.manual_seed(0)
    model = nn.ModuleDict({"router": nn.Linear(4, 3), "experts": nn.ModuleList(nn.Linear(4, 4) for _ in range(3))})
    gains = nn.Parameter(torch.ones(3))

    def loss(x):
        probabilities = model.router(x).softmax(-1)
        weight, choice = probabilities.max(-1)
        out = torch.zeros_like(x)
        for number, expert in enumerate(model.experts):
            (rows,) = torch.where(choice == number)
            out.index_add_(0, rows, gains[number] * expert(x[rows]) * weight[rows, None])
        load = F.one_hot(choice, 3).float().mean(0)
        return (out - x).square().mean() + 0.03 * (load * probabilities.mean(0)).sum()

    return loss, (torch.randn(64, 4),), {"wrt": model}
