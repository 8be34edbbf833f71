"""Healthy: matrix factorisation with sparse gradients and a sparse neighbourhood matrix."""

import torch
import torch.nn.functional as F
from torch import nn

EXPECT = {"kind": [], "parameters": {"0.weight": "flowing", "1.weight": "flowing"}, "own_backward": True}


def build():
    torch.manual_seed(0)
    tables = nn.ModuleList([nn.Embedding(50, 4, sparse=True), nn.EmbeddingBag(30, 4, sparse=True)])
    optimizer, neighbours = torch.optim.SparseAdam(tables.parameters()), (torch.rand(6, 6) < 0.4).float().to_sparse()

    def train(users, baskets):
        for _ in range(100):
            optimizer.zero_grad()
            scores = (torch.sparse.mm(neighbours, tables[0](users)) * tables[1](baskets)).sum(1)
            F.softplus(-scores).mean().backward()
            optimizer.step()

    return train, (torch.tensor([1, 1, 4, 7, 9, 4]), torch.randint(30, (6, 3))), {"wrt": tables}
