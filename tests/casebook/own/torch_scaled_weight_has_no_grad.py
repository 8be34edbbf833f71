"""A weight is scaled after `requires_grad=True`, so its `.grad` stays None."""

import torch

EXPECT = {"kind": ["forward_error"], "parameters": {}, "raises": "TypeError", "own_backward": True}


def build():
    torch.manual_seed(0)
    w, x = torch.randn(4, requires_grad=True) * 0.1, torch.randn(8, 4)  # culprit

    def train():
        for _ in range(10):
            (x @ w - 1).square().mean().backward()
            w.data -= 0.1 * w.grad  # culprit

    return train, (), {"wrt": {"w": w}}
