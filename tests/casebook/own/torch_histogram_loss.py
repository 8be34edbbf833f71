"""A colour histogram is matched with `histc`."""

import torch
from torch import nn

EXPECT = {"kind": ["non_differentiable"], "parameters": {"image": "none"}}


def build():
    torch.manual_seed(0)
    image = nn.Parameter(torch.rand(6, 6))

    def loss():
        counts = torch.histc(image.sigmoid(), bins=4, min=0, max=1)  # culprit
        return (counts - 9).abs().mean()

    return loss, (), {"wrt": {"image": image}}
