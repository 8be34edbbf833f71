"""Healthy: a forward algorithm whose impossible states are -inf, and a divergence with zero targets."""

import math

import torch
import torch.nn.functional as F
from torch import nn

EXPECT = {"kind": [], "parameters": {"moves": "flowing", "emit": "flowing"}}


def build():
    torch.manual_seed(0)
    moves, emit = nn.Parameter(torch.randn(3, 3)), nn.Linear(4, 3)

    def loss(x):
        scores = emit(x).log_softmax(-1)
        alpha = torch.tensor([0.0, -math.inf, -math.inf])
        for score in scores:
            alpha = torch.logsumexp(alpha[:, None] + moves.log_softmax(-1), 0) + score
        return -alpha.logsumexp(0) + F.kl_div(scores, torch.eye(3)[[0, 1, 2, 0, 1]], reduction="batchmean")

    return loss, (torch.randn(5, 4),), {"wrt": {"moves": moves, "emit": emit.weight}}
