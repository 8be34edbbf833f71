"""A hand-written normalisation keeps its running mean attached to the last step."""

import torch
from torch import nn

EXPECT = {"kind": ["backward_error"], "parameters": {}, "raises": "RuntimeError", "own_backward": True}


class Centre(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(6))

    def forward(self, x):
        self.mean = 0.9 * self.mean + 0.1 * x.mean(0)  # culprit
        return x - self.mean  # culprit


def build():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), Centre(), nn.Linear(6, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def train(x):
        for _ in range(5):
            optimizer.zero_grad()
            model(x).square().mean().backward()  # culprit
            optimizer.step()

    return train, (torch.randn(8, 4),), {"wrt": model}
