"""Healthy: the loss holds only the slope of an energy, on which the last bias has no bearing."""

import paddle
from paddle import nn

EXPECT = {"kind": [], "parameters": {"0.weight": "flowing", "2.weight": "flowing", "2.bias": "none"}}


def build():
    paddle.seed(0)
    energy = nn.Sequential(nn.Linear(2, 4), nn.Tanh(), nn.Linear(4, 1))
    forces = paddle.randn([5, 2])

    def loss():
        positions = paddle.randn([5, 2])
        positions.stop_gradient = False
        (slope,) = paddle.grad(energy(positions).sum(), positions, create_graph=True)
        return (slope + forces).square().mean()

    return loss, (), {}
