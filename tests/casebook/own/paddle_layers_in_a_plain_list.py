"""Blocks kept in a Python list are missing from parameters(), so the optimizer never moves them."""

import paddle
import paddle.nn.functional as F
from paddle import nn

EXPECT = {"kind": ["not_optimized"], "parameters": {}, "own_backward": True}


class Net(nn.Layer):
    def __init__(self):
        super().__init__()
        self.blocks = [nn.Linear(4, 4) for _ in range(2)]  # culprit
        self.out = nn.Linear(4, 1)

    def forward(self, x):
        for block in self.blocks:
            x = paddle.tanh(block(x))  # culprit
        return self.out(x)


def build():
    paddle.seed(0)
    net = Net()
    optimizer = paddle.optimizer.Momentum(0.1, parameters=net.parameters())

    def step(x):
        F.mse_loss(net(x), x[:, :1]).backward()
        optimizer.step()
        optimizer.clear_grad()

    return step, (paddle.randn([5, 4]),), {}
