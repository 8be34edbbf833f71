"""The running loss is a tensor that is never reset, so the second pass goes through the first step's graph."""

import torch
from torch import nn

EXPECT = {"kind": ["backward_error"], "parameters": {}, "raises": "RuntimeError", "own_backward": True}


def build():
    torch.manual_seed(0)
    model = nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def train(x):
        loss = 0
        for batch in x:
            optimizer.zero_grad()
            loss += model(batch).square().mean()  # culprit
            loss.backward()  # culprit
            optimizer.step()

    return train, (torch.randn(5, 8, 4),), {"wrt": model}
