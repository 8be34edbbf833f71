"""Healthy: a physics-informed network with second derivatives of its input."""

import paddle
from paddle import nn

EXPECT = {"kind": [], "parameters": {"first": "flowing"}, "own_backward": True}


def build():
    paddle.seed(0)
    net = nn.Sequential(nn.Linear(2, 8), nn.Tanh(), nn.Linear(8, 1))
    optimizer = paddle.optimizer.Adam(parameters=net.parameters())

    def step():
        x, t = paddle.rand([6, 1]), paddle.rand([6, 1])
        x.stop_gradient = t.stop_gradient = False
        u = net(paddle.concat([x, t], axis=1))
        u_x, u_t = paddle.grad(u, [x, t], create_graph=True)
        (u_xx,) = paddle.grad(u_x, x, create_graph=True)
        (u_t + u * u_x - 0.01 * u_xx).square().mean().backward()
        optimizer.step()
        optimizer.clear_grad()

    return step, (), {"wrt": {"first": net[0].weight}}
