"""The loss is a Normal's entropy, which does not depend on its mean."""

import torch
from torch import nn

EXPECT = {"kind": ["unused"], "parameters": {"mean": "none", "spread": "flowing"}}


def build():
    torch.manual_seed(0)
    mean, spread, x = nn.Linear(4, 2), nn.Parameter(torch.ones(2)), torch.randn(8, 4)

    def loss():
        policy = torch.distributions.Normal(mean(x), spread)  # culprit
        return -policy.entropy().mean()  # culprit

    return loss, (), {"wrt": {"mean": mean.weight, "spread": spread}}
