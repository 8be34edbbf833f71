"""A simulation writes each state into one tensor that earlier steps have read."""

import torch
from torch import nn

EXPECT = {"kind": ["backward_error"], "parameters": {}, "raises": "RuntimeError", "own_backward": True}


def build():
    torch.manual_seed(0)
    rate = nn.Parameter(torch.tensor([0.3, 0.2]))

    def step():
        states = torch.ones(6, 2)
        for t in range(5):
            change = rate * states[t]
            states[t + 1] = states[t] - change  # culprit
        states[-1].sum().backward()

    return step, (), {"wrt": {"rate": rate}}
