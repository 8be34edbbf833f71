"""Hidden layers are kept in a Python list, so the optimizer never sees them."""

import torch
from torch import nn

EXPECT = {"kind": ["not_optimized"], "parameters": {"hidden": "flowing", "out": "flowing"}, "own_backward": True}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden = [nn.Linear(4, 4) for _ in range(2)]
        self.out = nn.Linear(4, 1)

    def forward(self, x):
        for layer in self.hidden:
            x = layer(x).tanh()
        return self.out(x)


def build():
    torch.manual_seed(0)
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def step(x):
        model(x).square().mean().backward()
        optimizer.step()

    return step, (torch.randn(8, 4),), {"wrt": {"hidden": model.hidden[0].weight, "out": model.out.weight}}
