"""A hand-written distance matrix has zeros on its diagonal."""

import torch
import torch.nn.functional as F
from torch import nn

EXPECT = {"kind": ["nonfinite_backward"], "parameters": {"weight": "nonfinite"}, "own_backward": True}


def build():
    torch.manual_seed(0)
    embed = nn.Linear(5, 3, bias=False)
    optimizer = torch.optim.SGD(embed.parameters(), 0.1)

    def train(x):
        for _ in range(20):
            z = embed(x)
            distances = (z[:, None] - z).square().sum(-1).sqrt()  # culprit
            optimizer.zero_grad()
            F.relu(1 - distances).mean().backward()
            nn.utils.clip_grad_norm_(embed.parameters(), 1.0)
            optimizer.step()

    return train, (torch.randn(6, 5),), {"wrt": embed}
