"""A matrix is filled through `.data`, which autograd does not see."""

import torch
from torch import nn

EXPECT = {"kind": ["stop_gradient", "left_graph"], "parameters": {"angle": "none", "shift": "flowing"}}


def build():
    torch.manual_seed(0)
    angle, shift, x = nn.Parameter(torch.tensor(0.3)), nn.Parameter(torch.zeros(2)), torch.randn(8, 2)

    def loss():
        matrix = torch.eye(2)
        matrix.data[0, 1] = angle.sin()  # culprit
        return (x @ matrix + shift - 1).square().mean()

    return loss, (), {"wrt": {"angle": angle, "shift": shift}}
