"""Healthy: spectral, weight and orthogonal parametrisations, a pruned layer and a lazy one."""

import torch
from torch import nn

EXPECT = {"kind": [], "parameters": {}, "own_backward": True}


def build():
    torch.manual_seed(0)
    from torch.nn.utils import parametrizations, prune

    layers = [parametrizations.spectral_norm(nn.Linear(4, 4)), nn.utils.spectral_norm(nn.Linear(4, 4))]
    layers += [parametrizations.weight_norm(nn.Linear(4, 4)), parametrizations.orthogonal(nn.Linear(4, 4))]
    model = nn.Sequential(*layers, prune.l1_unstructured(nn.Linear(4, 4), "weight", 0.5), nn.Tanh(), nn.LazyLinear(1))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)

    def train(x):
        for _ in range(5):
            optimizer.zero_grad()
            (model(x) - 1).square().mean().backward()
            optimizer.step()

    return train, (torch.randn(8, 4),), {}
