"""Healthy: spectral and weight normalisation, a bias before batch normalisation, and Gumbel sampling."""

import torch
import torch.nn.functional as F
from torch import nn

EXPECT = {"kind": [], "parameters": {"0.weight_orig": "flowing"}, "own_backward": True}


def build():
    torch.manual_seed(0)
    first = nn.utils.spectral_norm(nn.Conv2d(2, 4, 3))
    last = nn.utils.parametrizations.weight_norm(nn.Linear(16, 3))
    model = nn.Sequential(first, nn.BatchNorm2d(4), nn.SiLU(True), nn.MaxPool2d(2), nn.Flatten(), last)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)

    def train(x, costs):
        for batch in range(100):
            (F.gumbel_softmax(model(x), hard=True) * costs).mean().backward()
            if batch % 2:
                optimizer.step()
                optimizer.zero_grad()

    return train, (torch.randn(4, 2, 6, 6), torch.rand(4, 3)), {"wrt": model}
