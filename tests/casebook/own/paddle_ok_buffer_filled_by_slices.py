"""Healthy: a recurrence writes its states into a tensor of zeros, and a PyLayer reverses a gradient."""

import paddle
import paddle.nn.functional as F
from paddle import nn

EXPECT = {"kind": [], "parameters": {"cell": "flowing", "domain": "flowing"}}


class Reverse(paddle.autograd.PyLayer):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, upstream):
        return -0.3 * upstream


def build():
    paddle.seed(0)
    cell, domain, x = nn.GRUCell(3, 4), nn.Linear(4, 1), paddle.randn([5, 2, 3])

    def step():
        states, state = paddle.zeros([5, 2, 4]), None
        for position in range(5):
            _, state = cell(x[position], state)
            states[position] = state
        states[:, :, 0] *= 2
        return states.square().mean() + F.softplus(domain(Reverse.apply(states))).mean()

    return step, (), {"wrt": {"cell": cell.weight_hh, "domain": domain.weight}}
