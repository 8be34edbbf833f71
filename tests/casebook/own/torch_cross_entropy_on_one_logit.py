"""A binary classifier with one output is trained with the multi-class loss, which is always 0."""

import torch
from torch import nn

EXPECT = {"kind": ["zero_gradient"], "parameters": {"0.weight": "zero", "2.weight": "zero"}, "own_backward": True}


def build():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 6), nn.ReLU(), nn.Linear(6, 1))
    criterion, optimizer = nn.CrossEntropyLoss(), torch.optim.SGD(model.parameters(), 0.1)

    def step(x, y):
        optimizer.zero_grad()
        loss = criterion(model(x), y)  # culprit
        loss.backward()
        optimizer.step()

    return step, (torch.randn(8, 4), torch.randint(2, (8, 1)).float()), {"wrt": model}
