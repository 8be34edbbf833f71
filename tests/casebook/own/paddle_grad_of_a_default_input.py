"""paddle.grad is asked for the slope with respect to coordinates that still have stop_gradient=True."""

import paddle
from paddle import nn

EXPECT = {"kind": ["not_recorded"], "parameters": {}, "own_backward": True, "raises": "SystemError"}


def build():
    paddle.seed(0)
    net, points = nn.Sequential(nn.Linear(2, 4), nn.Tanh(), nn.Linear(4, 1)), paddle.rand([5, 2])

    def step():
        field = net(points)  # culprit
        slope = paddle.grad(field, points, create_graph=True)[0]  # culprit
        slope.square().mean().backward()

    return step, (), {}
