"""The evaluation switches autograd off and never on again."""

import torch
from torch import nn

EXPECT = {"kind": ["stop_gradient", "not_recorded"], "parameters": {"weight": "flowing"}, "raises": "RuntimeError", "own_backward": True}


def build():
    torch.manual_seed(0)
    model = nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def evaluate(x):
        torch.set_grad_enabled(False)  # culprit
        return model(x).abs().mean().item()

    def train(x):
        try:
            for _ in range(5):
                optimizer.zero_grad()
                model(x).square().mean().backward()
                optimizer.step()
                evaluate(x)
        finally:
            torch.set_grad_enabled(True)

    return train, (torch.randn(8, 4),), {"wrt": model}
