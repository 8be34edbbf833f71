"""Predictions are collected as Python numbers and made a tensor again."""

import torch
import torch.nn.functional as F
from torch import nn

EXPECT = {"kind": ["left_graph"], "parameters": {"weight": "none"}, "own_backward": True}


def build():
    torch.manual_seed(0)
    model = nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def step(x, y):
        predictions = []
        for row in x:
            predictions.extend(model(row).tolist())  # culprit
        stacked = torch.FloatTensor(predictions).requires_grad_()  # culprit
        F.mse_loss(stacked, y).backward()
        optimizer.step()

    return step, (torch.randn(6, 4), torch.randn(6)), {"wrt": model}
