"""A text generator's sampled tokens are scored by a discriminator."""

import torch
import torch.nn.functional as F
from torch import nn

EXPECT = {"kind": ["non_differentiable"], "parameters": {"generator": "none"}, "own_backward": True}


def build():
    torch.manual_seed(0)
    generator, critic = nn.Linear(4, 7), nn.Sequential(nn.Embedding(7, 5), nn.Linear(5, 1))
    optimizer = torch.optim.Adam(generator.parameters())

    def step(z):
        tokens = torch.distributions.Categorical(logits=generator(z)).sample()  # culprit
        optimizer.zero_grad()
        F.softplus(-critic(tokens)).mean().backward()
        optimizer.step()

    return step, (torch.randn(8, 4),), {"wrt": {"generator": generator.weight}}
