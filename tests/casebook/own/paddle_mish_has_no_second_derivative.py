"""A physics-informed network with an activation whose derivative has no derivative."""

import paddle
import paddle.nn.functional as F
from paddle import nn

EXPECT = {"kind": ["no_gradient_defined"], "parameters": {}, "own_backward": True, "raises": "RuntimeError"}


def build():
    paddle.seed(0)
    first, second = nn.Linear(1, 6), nn.Linear(6, 1)

    def step():
        t = paddle.rand([5, 1])
        t.stop_gradient = False
        u = second(F.mish(first(t)))  # culprit
        (du,) = paddle.grad(u, t, create_graph=True)
        (du + u).square().mean().backward()

    return step, (), {}
