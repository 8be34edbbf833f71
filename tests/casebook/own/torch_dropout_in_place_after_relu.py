"""An in-place dropout overwrites what the ReLU before it saved."""

import torch
import torch.nn.functional as F
from torch import nn

EXPECT = {"kind": ["backward_error"], "parameters": {}, "raises": "RuntimeError"}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last, self.drop = nn.Linear(4, 8), nn.Linear(8, 2), nn.Dropout(0.2, inplace=True)

    def forward(self, x):
        h = F.relu(self.first(x), inplace=True)
        h = self.drop(h)  # culprit
        return self.last(h)


def build():
    torch.manual_seed(0)
    model, x = Net(), torch.randn(2, 3, 4)
    return lambda: model(x).square().mean(), (), {"wrt": model}
