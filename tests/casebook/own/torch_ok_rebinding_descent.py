"""Healthy: gradient descent on plain tensors, one updated in place and one rebound."""

import torch

EXPECT = {"kind": [], "parameters": {}, "own_backward": True}


def build():
    torch.manual_seed(0)
    def train(x, y):
        w, b = torch.randn(3, requires_grad=True), torch.zeros((), requires_grad=True)
        for _ in range(10_000):
            (x @ w + b - y).square().mean().backward()
            w = (w - 0.1 * w.grad).detach().requires_grad_()
            with torch.no_grad():
                b -= 0.1 * b.grad
                b.grad.zero_()

    return train, (torch.randn(8, 3), torch.randn(8)), {}
