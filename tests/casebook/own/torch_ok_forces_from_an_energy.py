"""Healthy: the loss is on forces alone, which the energy's last bias cannot change."""

import torch
import torch.nn.functional as F
from torch import nn

EXPECT = {"kind": [], "parameters": {"0.weight": "flowing"}}


def build():
    torch.manual_seed(0)
    energy = nn.Sequential(nn.Linear(3, 8), nn.SiLU(), nn.Linear(8, 1, bias=False))

    def loss(positions, forces):
        positions = positions.clone().requires_grad_()
        (slope,) = torch.autograd.grad(energy(positions).sum(), positions, create_graph=True)
        return F.mse_loss(-slope, forces)

    return loss, (torch.randn(6, 3), torch.randn(6, 3)), {"wrt": energy}
