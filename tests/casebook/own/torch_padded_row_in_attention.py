"""One sequence is all padding, and `MultiheadAttention` returns NaN for it."""

import torch
from torch import nn

EXPECT = {"kind": ["nonfinite_forward"], "parameters": {"in_proj_weight": "nonfinite"}}


def build():
    torch.manual_seed(0)
    attention, x = nn.MultiheadAttention(8, 2, batch_first=True), torch.randn(3, 5, 8)
    padding = torch.arange(5) >= torch.tensor([[5], [2], [0]])

    def loss():
        mixed, _ = attention(x, x, x, key_padding_mask=padding)  # culprit
        return mixed.square().mean()

    return loss, (), {"wrt": attention}
