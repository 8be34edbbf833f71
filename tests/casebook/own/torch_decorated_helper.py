"""A helper that was written for evaluation is reused in the loss, decorator and all."""

import torch
from torch import nn

EXPECT = {"kind": ["stop_gradient"], "parameters": {"weight": "none", "bias": "none"}, "raises": "RuntimeError", "own_backward": True}


@torch.no_grad()  # culprit
def dice(probabilities, mask):
    return 2 * (probabilities * mask).sum() / (probabilities.sum() + mask.sum())  # culprit


def build():
    torch.manual_seed(0)
    model = nn.Conv2d(1, 1, 3, padding=1)

    def step(x, mask):
        loss = 1 - dice(model(x).sigmoid(), mask)
        loss.backward()

    return step, (torch.randn(2, 1, 6, 6), torch.rand(2, 1, 6, 6).round()), {"wrt": model}
