"""Predicted positions index an image."""

import torch
from torch import nn

EXPECT = {"kind": ["non_differentiable"], "parameters": {"locate": "none", "head": "flowing"}}


def build():
    torch.manual_seed(0)
    locate, head, image = nn.Linear(4, 1), nn.Linear(3, 1), torch.randn(10, 3)

    def loss(x):
        position = (locate(x).sigmoid().squeeze(1) * 9).long()  # culprit
        return head(image[position]).square().mean()

    return loss, (torch.randn(8, 4),), {"wrt": {"locate": locate.weight, "head": head.weight}}
