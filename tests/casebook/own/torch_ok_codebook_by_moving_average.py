"""Healthy: a codebook that is a parameter and is updated through `.data`, with a straight-through estimator."""

import torch
import torch.nn.functional as F
from torch import nn

EXPECT = {"kind": [], "parameters": {"encoder": "flowing", "decoder": "flowing"}, "own_backward": True}


def build():
    torch.manual_seed(0)
    encoder, decoder, codebook = nn.Linear(4, 3), nn.Linear(3, 4), nn.Embedding(5, 3)
    optimizer = torch.optim.Adam([*encoder.parameters(), *decoder.parameters()])

    def train(x):
        for _ in range(5):
            z = encoder(x)
            nearest = torch.cdist(z, codebook.weight).argmin(1)
            quantised, chosen = codebook(nearest), F.one_hot(nearest, 5).float()
            codebook.weight.data.mul_(0.99).add_(chosen.T @ z.detach(), alpha=0.01)
            loss = F.mse_loss(decoder(z + (quantised - z).detach()), x) + 0.25 * F.mse_loss(z, quantised.detach())
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()

    return train, (torch.randn(8, 4),), {"wrt": {"encoder": encoder.weight, "decoder": decoder.weight}}
