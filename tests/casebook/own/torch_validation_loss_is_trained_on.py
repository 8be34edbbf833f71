"""The loss comes out of a no_grad block, and its flag is forced on."""

import torch
import torch.nn.functional as F
from torch import nn

EXPECT = {"kind": ["stop_gradient", "not_recorded"], "parameters": {"weight": "none"}, "own_backward": True}


def build():
    torch.manual_seed(0)
    model = nn.Linear(4, 2)
    optimizer = torch.optim.Adam(model.parameters())

    def step(x, y):
        with torch.no_grad():  # culprit
            logits = model(x)  # culprit
        loss = F.cross_entropy(logits, y)
        loss.requires_grad = True
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    return step, (torch.randn(8, 4), torch.randint(2, (8,))), {"wrt": model}
