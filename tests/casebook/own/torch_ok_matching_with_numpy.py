"""Healthy: predictions are matched to targets in NumPy, and the loss uses the tensors."""

import numpy as np
import torch
from torch import nn

EXPECT = {"kind": [], "parameters": {"weight": "flowing"}}


def build():
    torch.manual_seed(0)
    model, x, boxes = nn.Linear(4, 2), torch.randn(6, 4), torch.randn(3, 2)

    def loss():
        predicted = model(x)
        cost = torch.cdist(boxes, predicted).detach().numpy()
        rows = np.argmin(cost, axis=1)
        weights = torch.from_numpy(1 / (1 + cost.min(axis=1)))
        return (weights * (predicted[rows] - boxes).abs().sum(-1)).mean()

    return loss, (), {"wrt": model}
