"""One of two plain weight tensors was made without requires_grad."""

import torch

EXPECT = {"kind": ["not_recorded"], "parameters": {"w": "flowing", "b": "none"}}


def build():
    torch.manual_seed(0)
    w, b, x = torch.randn(3, 2, requires_grad=True), torch.zeros(2), torch.randn(5, 3)
    return lambda: (x @ w + b - 1).square().mean(), (), {"wrt": {"w": w, "b": b}}
