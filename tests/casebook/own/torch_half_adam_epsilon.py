"""Adam's epsilon is 0 in float16, so the first update turns a weight NaN."""

import torch
from torch import nn

EXPECT = {"kind": ["nonfinite_forward"], "parameters": {"weight": "nonfinite"}, "own_backward": True}


def build():
    torch.manual_seed(0)
    model = nn.Linear(4, 1).half()
    optimizer, x = torch.optim.Adam(model.parameters()), torch.randn(8, 4).half()
    x[:, 2] = 0

    def train():
        for _ in range(10):
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()  # culprit

    return train, (), {"wrt": model}
