"""A learned first state is forgotten over a long sequence."""

import torch
from torch import nn

EXPECT = {"kind": ["vanishing"], "parameters": {"start": ["flowing", "zero"]}}


def build():
    torch.manual_seed(0)
    cell, start, x = nn.RNNCell(2, 6), nn.Parameter(torch.randn(4, 6)), torch.randn(40, 4, 2)

    def loss():
        h = start
        for row in x:
            h = cell(row, h)  # culprit
        return h.square().mean()

    return loss, (), {"wrt": {"start": start, "cell": cell.weight_hh}}
