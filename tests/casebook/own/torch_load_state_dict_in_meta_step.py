"""Adapted weights are loaded with `load_state_dict`, so the learned step size gets no gradient."""

import copy

import torch
from torch import nn

EXPECT = {"kind": ["left_graph", "stop_gradient"], "parameters": {"rate": "none"}}


def build():
    torch.manual_seed(0)
    model, rate, x = nn.Linear(4, 1), nn.Parameter(torch.tensor(0.1)), torch.randn(8, 4)
    learner = copy.deepcopy(model)

    def loss():
        slopes = torch.autograd.grad(model(x[:4]).square().mean(), list(model.parameters()), create_graph=True)
        adapted = {name: p - rate * g for (name, p), g in zip(model.named_parameters(), slopes, strict=True)}
        learner.load_state_dict(adapted)  # culprit
        return learner(x[4:]).square().mean()

    return loss, (), {"wrt": {"rate": rate}}
