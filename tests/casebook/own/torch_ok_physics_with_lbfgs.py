"""Healthy: second derivatives by the input, in the closure of L-BFGS."""

import torch
from torch import nn

EXPECT = {"kind": [], "parameters": {"0.weight": "flowing", "2.bias": "flowing"}, "own_backward": True}


def build():
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(1, 8), nn.Tanh(), nn.Linear(8, 1))
    optimizer, t = torch.optim.LBFGS(net.parameters(), max_iter=3), torch.rand(12, 1).requires_grad_()

    def closure():
        optimizer.zero_grad()
        u = net(t)
        (speed,) = torch.autograd.grad(u.sum(), t, create_graph=True)
        (pull,) = torch.autograd.grad(speed.sum(), t, create_graph=True)
        loss = (pull + u - 1).square().mean()
        loss.backward()
        return loss

    def train():
        for _ in range(50):
            optimizer.step(closure)

    return train, (), {"wrt": net}
