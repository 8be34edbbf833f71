"""Truncated backpropagation without the detach: the second batch goes back into the first one's graph."""

import torch
import torch.nn.functional as F
from torch import nn

EXPECT = {"kind": ["backward_error"], "parameters": {}, "raises": "RuntimeError", "own_backward": True}


def build():
    torch.manual_seed(0)
    rnn, head = nn.GRU(3, 5), nn.Linear(5, 3)
    optimizer = torch.optim.SGD([*rnn.parameters(), *head.parameters()], 0.1)
    chunks = torch.randn(6, 4, 2, 3)

    def train():
        hidden = None
        for chunk in chunks:
            states, hidden = rnn(chunk, hidden)  # culprit
            optimizer.zero_grad()
            F.mse_loss(head(states), chunk).backward()  # culprit
            optimizer.step()

    return train, (), {"wrt": [rnn, head]}
