"""A policy's deviation comes from a logarithm of a negative number, and `Normal` refuses it."""

import torch
from torch import nn

EXPECT = {"kind": ["nonfinite_forward"], "parameters": {}, "raises": "ValueError"}


def build():
    torch.manual_seed(0)
    policy, x = nn.Linear(4, 2), torch.randn(8, 4)

    def loss():
        mean, variance = policy(x).unbind(-1)
        spread = variance.sqrt()  # culprit
        return -torch.distributions.Normal(mean, spread).log_prob(x[:, 0]).mean()

    return loss, (), {"wrt": policy}
