"""A meta-learner copies its adapted weight into the model, so the learned step size never moves."""

import torch
from torch import nn

EXPECT = {"kind": ["left_graph", "stop_gradient"], "parameters": {"rate": "none", "weight": "flowing"}}


def build():
    torch.manual_seed(0)
    model, rate = nn.Linear(4, 1, bias=False), nn.Parameter(torch.tensor(0.1))
    x, direction = torch.randn(6, 4), torch.randn(1, 4)

    def step():
        adapted = model.weight - rate * direction
        with torch.no_grad():  # culprit
            model.weight.copy_(adapted)  # culprit
        return model(x).abs().mean()

    return step, (), {"wrt": {"rate": rate, "weight": model.weight}}
