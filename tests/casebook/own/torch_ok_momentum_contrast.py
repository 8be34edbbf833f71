"""Healthy: a key encoder that follows the query encoder, and a queue of keys."""

import copy

import torch
import torch.nn.functional as F
from torch import nn

EXPECT = {"kind": [], "parameters": {"weight": "flowing"}, "own_backward": True}


def build():
    torch.manual_seed(0)
    query = nn.Linear(6, 4)
    key, queue = copy.deepcopy(query).requires_grad_(False), F.normalize(torch.randn(16, 4))
    optimizer = torch.optim.SGD(query.parameters(), 0.1)

    def train(x):
        for step in range(4):
            q = F.normalize(query(x + 0.1 * torch.randn_like(x)))
            with torch.no_grad():
                for slow, fast in zip(key.parameters(), query.parameters(), strict=True):
                    slow.data = 0.99 * slow.data + 0.01 * fast.data
                k = F.normalize(key(x))
            logits = torch.cat([(q * k).sum(1, keepdim=True), q @ queue.clone().T], 1)
            logits /= 0.2
            queue[4 * step : 4 * step + 4] = k
            optimizer.zero_grad()
            F.cross_entropy(logits, torch.zeros(4, dtype=torch.long)).backward()
            optimizer.step()

    return train, (torch.randn(4, 6),), {"wrt": query}
