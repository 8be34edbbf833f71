"""`w = w - rate * w.grad` under `no_grad` leaves a tensor without a gradient for the second step."""

import torch

EXPECT = {"kind": ["not_recorded", "stop_gradient"], "parameters": {}, "raises": "RuntimeError", "own_backward": True}


def build():
    torch.manual_seed(0)
    x = torch.randn(8, 3)

    def train():
        w = torch.randn(3, requires_grad=True)
        for _ in range(100):
            loss = (x @ w - 1).square().mean()
            loss.backward()
            with torch.no_grad():  # culprit
                w = w - 0.1 * w.grad  # culprit

    return train, (), {}
