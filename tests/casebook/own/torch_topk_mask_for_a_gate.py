"""A gate's scores only choose which experts run."""

import torch
from torch import nn

EXPECT = {"kind": ["non_differentiable"], "parameters": {"gate": "none", "experts": "flowing"}}


def build():
    torch.manual_seed(0)
    gate, experts, x = nn.Linear(4, 5), nn.Linear(4, 5), torch.randn(8, 4)

    def loss():
        scores = gate(x).softmax(-1)
        chosen = scores.topk(2).indices  # culprit
        mask = torch.zeros_like(scores).scatter_(1, chosen, 1.0)
        return ((mask * experts(x)).sum(-1) - 1).square().mean()

    return loss, (), {"wrt": {"gate": gate.weight, "experts": experts.weight}}
