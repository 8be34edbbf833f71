"""A smoothing step in NumPy sits between two layers."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

EXPECT = {"kind": ["left_graph"], "parameters": {"0.weight": "none", "1.weight": "flowing"}, "own_backward": True}


def smooth(signal):
    rows = signal.detach().cpu().numpy()  # culprit
    rows = np.stack([np.convolve(row, np.ones(3) / 3, "same") for row in rows])
    return torch.FloatTensor(rows)


def build():
    torch.manual_seed(0)
    layers = nn.ModuleList([nn.Linear(4, 7), nn.Linear(7, 1)])
    optimizer = torch.optim.Adam(layers.parameters())

    def step(x, y):
        loss = F.mse_loss(layers[1](smooth(layers[0](x))), y)
        loss.backward()
        optimizer.step()

    return step, (torch.randn(8, 4), torch.randn(8, 1)), {"wrt": layers}
