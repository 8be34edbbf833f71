"""Healthy: per-sample gradients with torch.func."""

import torch
from torch import nn

EXPECT = {"kind": [], "parameters": {}, "own_backward": True}


def build():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 1))
    weights = {name: p.detach() for name, p in model.named_parameters()}

    def loss(weights, x, y):
        return (torch.func.functional_call(model, weights, x) - y).square().sum()

    def step(x, y):
        return torch.func.vmap(torch.func.grad(loss), in_dims=(None, 0, 0))(weights, x, y)

    return step, (torch.randn(6, 3), torch.randn(6, 1)), {}
