"""A layer is created inside `forward`, so it is new, and untrained, at each step."""

import torch
import torch.nn.functional as F
from torch import nn

EXPECT = {"kind": ["not_optimized"], "parameters": {}, "own_backward": True}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Linear(4, 6)

    def forward(self, x):
        h = self.body(x).relu()
        return nn.Linear(h.shape[1], 2)(h)  # culprit


def build():
    torch.manual_seed(0)
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def train(x, y):
        for _ in range(20):
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            optimizer.step()

    return train, (torch.randn(8, 4), torch.randint(2, (8,))), {}
