"""Class weights are normalised in place between the forward and the backward pass."""

import torch
import torch.nn.functional as F
from torch import nn

EXPECT = {"kind": ["backward_error"], "parameters": {}, "raises": "RuntimeError", "own_backward": True}


def build():
    torch.manual_seed(0)
    body, head = nn.Linear(4, 6), nn.Linear(6, 3, bias=False)

    def step(x, y):
        loss = F.cross_entropy(head(body(x)), y)
        with torch.no_grad():
            head.weight /= head.weight.norm(dim=1, keepdim=True)  # culprit
        loss.backward()

    return step, (torch.randn(8, 4), torch.randint(3, (8,))), {"wrt": {"body": body.weight, "head": head.weight}}
